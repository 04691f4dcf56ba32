"""Turns Ctrl-C, SIGTERM and SIGHUP into exceptions, at moments when stopping loses nothing.

Only the main thread gets signals, so another stops only if `stop_thread` says so.
"""

import contextlib
import os
import signal
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from rl_lm.errors import RunError


class Terminated(SystemExit):
  """What SIGTERM and SIGHUP raise, as Ctrl-C raises `KeyboardInterrupt`."""


class _State(threading.local):
  agreed = 0
  deferring = False


_state = _State()
_received: list[int] = []  # The first signal, once there is one.
_replaced: dict[int, Any] = {}
_by_agreement = threading.Event()
_stopped_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@contextlib.contextmanager
def handled() -> Iterator[None]:
  """Handles the signals within the block. A second Ctrl-C goes to the handler from before it."""
  if _replaced or threading.current_thread() is not threading.main_thread():
    yield
    return
  try:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
      if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As by nohup.
        _replaced[number] = signal.signal(number, _handle) or signal.SIG_DFL
    yield
  except RunError:
    raise
  except Exception:
    # A library may turn the stop into an error of its own, as an interrupted import does.
    _state.deferring = False
    check()
    raise
  finally:
    _restore()


@contextlib.contextmanager
def deferred(deferring: bool = True) -> Iterator[None]:
  """Holds a signal back until the block ends, or with False, lets it through within the block."""
  outer, _state.deferring = _state.deferring, deferring
  try:
    check()
    yield
    check()
  finally:
    _state.deferring = outer
  check()


@contextlib.contextmanager
def unhandled() -> Iterator[None]:
  """Lets a signal end the process within the block, as it would without `handled`."""
  ours = {number: signal.signal(number, handler) for number, handler in _replaced.items()}
  try:
    yield
  finally:
    for number, handler in ours.items():
      signal.signal(number, handler)


@contextlib.contextmanager
def by_agreement() -> Iterator[None]:
  """Within the block a signal has no effect until `agree`, so that all hosts stop at one place."""
  _by_agreement.set()
  try:
    yield
  finally:
    _by_agreement.clear()


def needs_agreement() -> bool:
  """Whether that block is running."""
  return _by_agreement.is_set()


def agree(number: int) -> None:
  """Takes the signal that some host has received, or 0, as this thread's own."""
  _state.agreed = number


def stop_thread(thread: threading.Thread) -> None:
  """Makes another thread act as if it had received SIGTERM."""
  _stopped_threads.add(thread)


def pending() -> int:
  """Returns the signal that has asked this thread to stop, or 0."""
  if threading.current_thread() is threading.main_thread():
    return _received[0] if _received else 0
  return signal.SIGTERM if threading.current_thread() in _stopped_threads else 0


def received() -> bool:
  """Whether a signal has asked the run to stop. Any thread may ask."""
  return bool(_received)


def check() -> None:
  """Raises for a signal that was held back, or whose exception some other code swallowed."""
  number = _state.agreed if needs_agreement() else pending()
  if number and not _state.deferring:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)


def _handle(number: int, frame: object) -> None:
  if received():
    return  # Schedulers and wrappers often deliver one SIGTERM twice.
  _received.append(number)
  signal.signal(signal.SIGINT, _replaced[signal.SIGINT])
  with contextlib.suppress(OSError):
    os.write(2, b"\nStopping. Another Ctrl-C quits at once, without saving.\n")
  check()


def _restore() -> None:
  while _replaced:
    signal.signal(*_replaced.popitem())
  _received.clear()
  _state.agreed, _state.deferring = 0, False


# A reward's process pool ends its workers with SIGTERM, which they must not hold back.
os.register_at_fork(after_in_child=_restore)
