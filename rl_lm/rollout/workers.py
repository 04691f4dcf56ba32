"""Runs jobs one after another, on a thread of their own or on the caller's."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from rl_lm import signals

T = TypeVar("T")


class Worker:
  """Unlike a `ThreadPoolExecutor`'s, its thread can be stopped, or left behind if it hangs."""

  def __init__(self, name: str, threaded: bool) -> None:
    self.threaded = threaded
    self._jobs: queue.SimpleQueue[tuple[Future, Callable[[], Any]] | None] = queue.SimpleQueue()
    self._thread = threading.Thread(target=self._work, name=name, daemon=True) if threaded else None
    if self._thread:
      self._thread.start()

  def submit(self, job: Callable[[], T]) -> Future[T]:
    """Queues a job. Without a thread it runs now, and raises here if it fails."""
    result: Future[T] = Future()
    if self._thread:
      self._jobs.put((result, job))
    else:
      result.set_result(job())
    return result

  def wait(self) -> None:
    """Waits for the jobs submitted so far."""
    self.submit(lambda: None).result()

  def stop(self, seconds: float | None) -> None:
    """Cuts the jobs short at their next check for signals, and waits for that at most so long."""
    if self._thread:
      signals.stop_thread(self._thread)
      self._jobs.put(None)
      self._thread.join(seconds)

  def _work(self) -> None:
    for result, job in iter(self._jobs.get, None):
      try:
        result.set_result(job())
      except BaseException as error:
        result.set_exception(error)
      del result, job  # It may hold a copy of the weights.
