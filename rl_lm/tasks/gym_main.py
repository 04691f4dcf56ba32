"""The process that runs reasoning-gym. It is started as a script and imports nothing of rl_lm.

It reads `[function, spec, *arguments]` as JSON lines, where a spec is `[name, options, level]`.
Each reply is `{"value": ...}`, or `{"refused": cause}` for a spec that makes no problems.
"""

import cmath
import contextlib
import dataclasses
import functools
import inspect
import json
import os
import random
import re
import resource
import signal
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

# Problems are made a block at a time, as some generators make all of theirs at once.
_BLOCK = 100
_MEMORY_BYTES = 4 << 30
_EXECUTES = re.compile(r"\bexec\(")
_EVALUATES = re.compile(r"\b(?:eval|exec|parse_expr|sympify)\(")
_NONSENSE = "qzx"


def names(_: str) -> list[str]:
  """Returns every generator's."""
  from reasoning_gym.factory import DATASETS

  return sorted(DATASETS.keys() - {"composite"})


def problem(spec: str, index: int) -> list[str | None]:
  """Returns the question, and a right answer if the generator knows one."""
  entry = _entry(spec, index)
  return [entry["question"], None if entry["answer"] is None else str(entry["answer"])]


@functools.cache
def evaluating(spec: str) -> list[str]:
  """Returns the parts that may run a model's text: stored programs, or the answer."""
  dataset = _dataset(spec, 0)
  parts = {"generator": (dataset, _EXECUTES), "verifier": (dataset.score_answer, _EVALUATES)}
  return [
    part
    for part, (owner, calls) in parts.items()
    if calls.search(inspect.getsource(sys.modules[owner.__module__]))
  ]


def score(spec: str, index: int, question: str, answer: str, seconds: float) -> float:
  """Returns the generator's mark, from 0 to 1. An answer that breaks or stalls it gets 0."""
  dataset, entry = _dataset(spec, index // _BLOCK), _entry(spec, index)
  if entry["question"] != question:
    raise ValueError(f"problem {index} came out differently when it was made again")

  def mark() -> float:
    found = float(dataset.score_answer(answer, entry))
    if found < 1 or answer.casefold() == str(entry["answer"]).casefold():
      return found
    return 0.0 if found > 1 or _is_fooled(dataset, entry, answer) else found

  return _in_child(mark, seconds)


def _is_fooled(dataset: Any, entry: dict[str, Any], answer: str) -> bool:
  """Whether full marks for an answer other than the generator's own come from a known flaw."""
  match entry["metadata"].get("source_dataset"):
    case "puzzle24":  # It takes any four numbers.
      return sorted(map(int, re.findall(r"\d+", answer))) != sorted(entry["metadata"]["numbers"])
    case "coin_flip":  # It takes any start of the number, such as 0.
      return abs(Fraction(answer.replace(",", "")) - Fraction(entry["answer"])) > 1e-4
    case "complex_arithmetic":  # To it, min(1, nan) is 1.
      return not cmath.isfinite(dataset.parse_string_to_complex(answer))
  with contextlib.suppress(Exception):
    return dataset.score_answer(_NONSENSE, entry) >= 1  # As game_of_life_halting's does.
  return False


@functools.lru_cache(maxsize=64)
def _dataset(spec: str, block: int) -> Any:
  from reasoning_gym import factory

  name, options, level = json.loads(spec)
  config = factory.DATASETS[name][1]()
  if level is not None:
    if not factory.has_curriculum(name):
      raise ValueError("it has no levels. Unset data.task.levels")
    curriculum = factory.create_curriculum(name)
    if level > (top := max(len(attribute.levels) for attribute in curriculum.attributes.values())):
      raise ValueError(f"data.task.levels has {level}, but its levels are 1 to {top}")
    curriculum.set_global_level(level - 1)
    config = curriculum.generate_configuration()
  settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
  known = sorted(settings.keys() - {"seed", "size"})
  for option, value in options.items():
    if option not in known:
      raise ValueError(f"it has no option {option!r}. Choose from: {', '.join(known)}")
    settings[option] = tuple(value) if isinstance(settings[option], tuple) else value
  _seed(block)
  return factory.create_dataset(name, **settings | {"seed": block * _BLOCK, "size": _BLOCK})


@functools.lru_cache(maxsize=256)
def _entry(spec: str, index: int) -> dict[str, Any]:
  dataset = _dataset(spec, index // _BLOCK)
  _seed(index)
  return dataset[index % _BLOCK]


def _seed(number: int) -> None:
  """Some generators draw from the global streams."""
  import numpy as np

  random.seed(number)
  np.random.seed(number)


def _in_child(mark: Callable[[], float], seconds: float) -> float:
  """The variables that an evaluated answer changes, and its memory, go with the child."""
  reading, writing = os.pipe()
  if not (child := os.fork()):
    try:
      os.dup2(writing, 0)
      os.closerange(1, 1024)
      os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # The file opens as 1.
      for limit, most in ((resource.RLIMIT_AS, _MEMORY_BYTES), (resource.RLIMIT_NPROC, 0)):
        with contextlib.suppress(ValueError, OSError):  # Already lower, or macOS, which refuses.
          resource.setrlimit(limit, (most, most))
      signal.setitimer(signal.ITIMER_PROF, seconds)
      signal.setitimer(signal.ITIMER_REAL, 20 * seconds)  # For one that sleeps.
      os.write(0, repr(mark()).encode())
    finally:
      os._exit(0)
  os.close(writing)
  os.waitpid(child, 0)
  os.set_blocking(reading, False)
  try:
    found = float(os.read(reading, 64))
  except (ValueError, BlockingIOError):
    found = 0.0
  os.close(reading)
  return min(found, 1.0) if found > 0 else 0.0


def main() -> None:
  """Serves requests until the parent closes the pipe, or dies."""
  replies = os.fdopen(os.dup(1), "w")
  os.dup2(2, 1)  # A library's stray print must not pass for a reply.
  for number in (signal.SIGPROF, signal.SIGALRM):
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
  functions: dict[str, Any] = {f.__name__: f for f in (names, problem, evaluating, score)}
  print(json.dumps(names("")), file=replies, flush=True)
  for line in sys.stdin:
    function, spec, *arguments = json.loads(line)
    try:
      reply = {"value": functions[function](json.dumps(spec), *arguments)}
    except Exception as error:
      reply = {"refused": str(error) or type(error).__name__}
    print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
  main()
