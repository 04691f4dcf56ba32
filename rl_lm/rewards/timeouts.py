"""Gives up on a call that takes too long.

Rewards are often closures or hold clients, so they cannot move to a process that could be killed.
Many set alarms, which work only on the main thread, so there they stay and are interrupted.
"""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from absl import logging

T = TypeVar("T")

# Rewards set and cancel SIGALRM, and schedulers send SIGUSR1 and SIGUSR2.
_SIGNAL = signal.SIGVTALRM
_REPEAT_SECONDS = 1.0


class Overdue(BaseException):
  """The time is up. It is no `Exception`, which the function might catch and score as 0."""


def call_within(seconds: float, function: Callable[[], T], what: str) -> T:
  """Returns `function()`, or raises `Overdue` if that took over `seconds`. 0 sets no limit."""
  if not seconds:
    return function()
  seconds = min(seconds, threading.TIMEOUT_MAX)
  if threading.current_thread() is threading.main_thread():
    return _interrupting(seconds, function, what)
  return _abandoning(seconds, function)


def _interrupting(seconds: float, function: Callable[[], T], what: str) -> T:
  done, running, late = threading.Event(), True, False

  def watch(thread: int) -> None:
    nonlocal late
    tries = 0
    # Again and again, since the function may swallow one or hang anew as it cleans up.
    while not done.wait(_REPEAT_SECONDS if late else seconds):
      late, tries = True, tries + 1
      signal.pthread_kill(thread, _SIGNAL)
      if tries == 10:
        logging.warning("%s has hung, and does not let itself be interrupted.", what)

  def interrupt(number: int, frame: object) -> None:
    if running:
      raise Overdue

  watchdog = threading.Thread(target=watch, args=[threading.get_ident()], daemon=True)
  previous = signal.signal(_SIGNAL, interrupt)
  try:
    try:
      watchdog.start()
      result = function()
    finally:
      running = False
  except Exception as error:
    if late:
      raise Overdue from error
    raise
  finally:
    done.set()
    if watchdog.is_alive():
      watchdog.join()
    signal.signal(_SIGNAL, previous or signal.SIG_DFL)
  if late:  # It swallowed the interruption, so the result is not a real one.
    raise Overdue
  return result


def in_background(function: Callable[[], T]) -> Future[T]:
  """Calls `function` on a thread of its own, which the process does not wait for when it ends."""
  result: Future[T] = Future()

  def work() -> None:
    try:
      result.set_result(function())
    except BaseException as error:
      result.set_exception(error)

  threading.Thread(target=work, daemon=True).start()
  return result


def _abandoning(seconds: float, function: Callable[[], T]) -> T:
  """No other thread can be interrupted, so the call runs in one that can be left behind."""
  result = in_background(function)
  if not wait([result], seconds).done:
    raise Overdue
  return result.result()
