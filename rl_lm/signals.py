"""Turns Ctrl-C, SIGTERM and SIGHUP into exceptions, at moments when stopping loses nothing.

Only the main thread gets signals, so all of this does nothing in any other.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rl_lm.errors import RunError


class Terminated(SystemExit):
  """What SIGTERM and SIGHUP raise, as Ctrl-C raises `KeyboardInterrupt`."""


class _State(threading.local):
  received: int | None = None
  deferring = False


_state = _State()
_replaced: dict[int, Any] = {}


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


def received() -> bool:
  """Whether a signal has asked the run to stop."""
  return _state.received is not None


def check() -> None:
  """Raises for a signal that was held back, or whose exception some other code swallowed."""
  if _state.received is not None and not _state.deferring:
    raise (
      KeyboardInterrupt if _state.received == signal.SIGINT else Terminated(128 + _state.received)
    )


def check_agreed(gather: Callable[[int], list[int]]) -> None:
  """Like `check`, for a signal that any host has received."""
  check()


def _handle(number: int, frame: object) -> None:
  if received():
    return  # Schedulers and wrappers often deliver one SIGTERM twice.
  _state.received = number
  signal.signal(signal.SIGINT, _replaced[signal.SIGINT])
  with contextlib.suppress(OSError):
    os.write(2, b"\nStopping. Another Ctrl-C quits at once, without saving.\n")
  check()


def _restore() -> None:
  while _replaced:
    signal.signal(*_replaced.popitem())
  _state.received, _state.deferring = None, False


# A reward's process pool ends its workers with SIGTERM, which they must not hold back.
os.register_at_fork(after_in_child=_restore)
