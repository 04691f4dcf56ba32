"""Runs unit tests against a program. It is started as a script and imports nothing of rl_lm.

The program lives in a child process, which never holds the tests or the pipe for the verdicts. The
tests reach it through proxies, and get copies of plain values. So neither its exit, nor what it
prints, nor an object that equals everything can pass a test.
"""

import builtins
import collections
import contextlib
import ctypes
import datetime
import decimal
import fractions
import importlib
import json
import numbers
import operator
import os
import random
import resource
import struct
import sys
from collections.abc import Callable, ItemsView, KeysView
from typing import IO, Any

_LONGEST_MESSAGE = 16 << 20
_CONTAINERS: dict[str, Any] = {
  t.__name__: t for t in (list, tuple, set, frozenset, collections.deque)
}
_MAPPINGS: dict[str, Any] = {
  t.__name__: t for t in (collections.Counter, collections.OrderedDict, dict)
}
_FROM_TEXT: dict[str, Any] = {
  t.__name__: t
  for t in (complex, decimal.Decimal, fractions.Fraction, datetime.datetime, datetime.date)
}
_TYPES: dict[str, Any] = _CONTAINERS | {
  t.__name__: t for t in (int, float, complex, bool, str, bytes, dict)
}
# For each machine: its audit code, and its system calls that start a process or a thread.
_CLONES = {"x86_64": (0xC000003E, (56, 57, 58, 435)), "aarch64": (0xC00000B7, (220, 435))}


def _packed(x: Any, handle: Callable[[Any], int]) -> Any:
  """A subclass crosses as its plain base, and anything else as a handle."""
  if x is None or isinstance(x, bool | str | float):
    return x
  if isinstance(x, numbers.Integral):
    return ["int", hex(x)]  # type: ignore[call-overload]
  if any(x is kind for kind in _TYPES.values()):
    return ["type", x.__name__]
  if isinstance(x, range):
    return ["range", [x.start, x.stop, x.step]]
  if isinstance(x, KeysView | ItemsView):
    return _packed(set(x), handle)
  if type(x).__module__ == "numpy" and getattr(x, "shape", None) == ():
    return _packed(x.item(), handle)
  for name, kind in _MAPPINGS.items():
    if isinstance(x, kind):
      return [name, [_packed(item, handle) for item in x.items()]]
  if isinstance(x, bytes | bytearray):
    return ["bytes", x.hex()]
  for name, kind in (_CONTAINERS | _FROM_TEXT).items():
    if isinstance(x, kind):
      return [name, str(x) if name in _FROM_TEXT else [_packed(item, handle) for item in x]]
  return ["handle", handle(x)]


def _unpacked(x: Any, handle: Callable[[int], Any]) -> Any:
  if not isinstance(x, list):
    return x
  name, content = x
  if name in _CONTAINERS or name in _MAPPINGS:
    items = [_unpacked(item, handle) for item in content]
    return _CONTAINERS[name](items) if name in _CONTAINERS else _MAPPINGS[name](dict(items))
  if kind := _FROM_TEXT.get(name):
    return getattr(kind, "fromisoformat", kind)(content)
  readers: dict[str, Callable[[Any], Any]] = {
    "int": lambda digits: int(digits, 16),
    "bytes": bytes.fromhex,
    "range": lambda bounds: range(*bounds),
    "type": _TYPES.__getitem__,
    "handle": handle,
  }
  return readers[name](content)


def _serve(requests: IO[str], replies: IO[str]) -> None:
  """The child: does to the program's objects what the tests do to their proxies."""
  held: list[Any] = []
  names: dict[str, Any] = {"__name__": "solution"}  # So that its own `__main__` block stays idle.
  actions: dict[str, Callable[..., Any]] = {
    "run": lambda code: exec(code, names),
    "name": lambda name: names[name],
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    **{f.__name__: f for f in (getattr, setattr, bool, len, list, operator.getitem)},
  }

  def hold(x: Any) -> int:
    held.append(x)
    return len(held) - 1

  for line in requests:
    action, *arguments = _unpacked(json.loads(line), held.__getitem__)
    try:
      result = actions[action](*arguments)
      reply = _packed([None, result, arguments[1] if action == "call" else ()], hold)
    except Exception as error:
      reply = _packed([[kind.__name__ for kind in type(error).__mro__], str(error), ()], hold)
    print(json.dumps(reply), file=replies, flush=True)


class _Ended(BaseException):
  """The program has exited or broken the protocol. No test may catch that as its own error."""


class _Program:
  """The tests' end of the pipes."""

  def __init__(self, requests: IO[str], replies: IO[str]) -> None:
    self._requests, self._replies = requests, replies
    self.may_stop_iteration = False

  def ask(self, action: str, *arguments: Any) -> Any:
    request = json.dumps(_packed([action, *arguments], lambda proxy: vars(proxy)["_handle"]))
    try:
      print(request, file=self._requests, flush=True)
      reply = json.loads(self._replies.readline(_LONGEST_MESSAGE))
      raised, result, after = _unpacked(reply, lambda handle: _Proxy(self, handle))
    except Exception:
      raise _Ended("The program ended, or ran out of time or memory.") from None
    if raised:
      if "StopIteration" in raised and not self.may_stop_iteration:
        raise RuntimeError("StopIteration")  # It would end a test's `all(map(...))` as a pass.
      kinds = (getattr(builtins, name, None) for name in raised)
      raise next(k for k in kinds if isinstance(k, type) and issubclass(k, Exception))(result)
    for given, changed in zip(arguments[1] if action == "call" else (), after, strict=False):
      if isinstance(given, list | dict | set):  # As if it had been changed in place.
        given.clear()
        (given.extend if isinstance(given, list) else given.update)(changed)
    return result


class _Proxy:
  """One of the program's objects. It equals nothing but itself."""

  def __init__(self, program: _Program, handle: int) -> None:
    vars(self).update(_handle=handle, _ask=lambda action, *more: program.ask(action, self, *more))

  def __call__(self, *arguments: Any, **keywords: Any) -> Any:
    return self._ask("call", arguments, keywords)

  def __getattr__(self, name: str) -> Any:
    return self._ask("getattr", name)

  def __setattr__(self, name: str, value: Any) -> None:
    self._ask("setattr", name, value)

  def __getitem__(self, key: Any) -> Any:
    return self._ask("getitem", key)

  def __iter__(self) -> Any:
    return iter(self._ask("list"))

  def __len__(self) -> int:
    return self._ask("len")

  def __bool__(self) -> bool:
    return self._ask("bool")


class _Fallback(dict[str, Any]):
  """The tests' builtins. The program supplies only the names that Python lacks."""

  def __init__(self, program: _Program) -> None:
    super().__init__(vars(builtins))
    self._program = program

  def __missing__(self, name: str) -> Any:
    if name in sys.stdlib_module_names:  # Some tests rely on the solution's imports.
      return importlib.import_module(name)
    return self._program.ask("name", name)


def _limit(seconds: int, megabytes: int) -> None:
  limits = {resource.RLIMIT_CPU: seconds, resource.RLIMIT_AS: megabytes << 20}
  for kind, most in (limits | {resource.RLIMIT_FSIZE: 16 << 20, resource.RLIMIT_CORE: 0}).items():
    with contextlib.suppress(ValueError, OSError):  # Already lower, or macOS, which refuses.
      resource.setrlimit(kind, (most, most))


def _forbid_processes() -> None:
  """Each new process would get limits of its own. Root is exempt from RLIMIT_NPROC."""
  resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
  if sys.platform == "linux" and os.uname().machine in _CLONES:
    machine, calls = _CLONES[os.uname().machine]
    load, equal, at_least, give, allow, refuse = 0x20, 0x15, 0x35, 0x06, 0x7FFF0000, 0x50001
    lines = [(load, 0, 0, 4), (equal, 1, 0, machine), (give, 0, 0, refuse), (load, 0, 0, 0)]
    for test, call in (*((equal, call) for call in calls), (at_least, 1 << 30)):
      lines += [(test, 0, 1, call), (give, 0, 0, refuse)]
    lines.append((give, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in lines))
    _prctl(38, 1)  # PR_SET_NO_NEW_PRIVS
    _prctl(22, 2, struct.pack("HP", len(lines), ctypes.addressof(code)))  # A seccomp filter.


def _prctl(option: int, value: int, data: bytes | None = None) -> None:
  if sys.platform == "linux":
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), data, None, None)


def _start_program() -> _Program:
  (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
  if os.fork():
    os.close(their_in)
    os.close(their_out)
    return _Program(os.fdopen(our_out, "w"), os.fdopen(our_in))
  try:
    os.close(our_in)
    os.close(our_out)
    for stream in (0, 1, 2):
      os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    _forbid_processes()
    random.seed(1)
    _serve(os.fdopen(their_in), os.fdopen(their_out, "w"))
  finally:
    os._exit(0)


def _failure(run: Callable[[], Any]) -> str:
  try:
    run()
  except BaseException as error:
    return f"{type(error).__name__.strip('_')}: {error}"[:200]
  return ""


def main() -> None:
  """Reads one job as JSON. Prints `started`, then each test's failure, or "" for a pass."""
  _limit(*map(int, sys.argv[1:]))
  _prctl(4, 0)  # Not dumpable, so the child can neither trace this process nor open its files.
  program = _start_program()
  random.seed(0)  # So that a grade repeats.
  job, verdicts = json.load(sys.stdin), os.fdopen(os.dup(1), "w")
  os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
  program.may_stop_iteration = any("StopIteration" in c for c in (job["setup"], *job["tests"]))
  print("started", file=verdicts, flush=True)
  names: dict[str, Any] = {"__builtins__": _Fallback(program), "__name__": "tests"}

  def prepare() -> None:
    for piece in job["program"]:
      program.ask("run", piece)
    exec(job["stub"], names)
    for name in job["entries"]:
      names[name] = program.ask("name", name)
    exec(job["setup"], names)

  broken = _failure(prepare)
  for test in job["tests"]:
    failure = broken or _failure(lambda test=test: exec(test, names))  # type: ignore[misc]
    print(json.dumps(failure), file=verdicts, flush=True)
  os._exit(0)


if __name__ == "__main__":
  main()
