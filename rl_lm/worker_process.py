"""A process that answers in JSON lines, in which grading can be killed or confined."""

import contextlib
import json
import os
import selectors
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

# Deadlines count processor time. This only catches a worker that has stopped running.
_SILENCE_SECONDS = 300.0
# Each thread's stack counts against a memory limit.
REPEATABLE = {"PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}


class WorkerError(RuntimeError):
  """The worker failed for a reason that says nothing about the answer.

  Attributes:
    status: Its exit status, if it has ended.
  """

  def __init__(self, message: str, status: int | None = None) -> None:
    super().__init__(message)
    self.status = status


class WorkerProcess:
  """Runs a script, which first replies that it is ready. It starts on first use, and again if dead.

  Args:
    name: For errors, such as `maths`.
    script: Imports nothing of rl_lm, so that it starts quickly.
    confine: Wraps its command line, as the sandbox does.
  """

  process: subprocess.Popen[bytes] | None
  _log: IO[bytes]

  def __init__(
    self, name: str, script: Path, confine: Callable[[Sequence[str]], Sequence[str]] = list
  ) -> None:
    self._name, self._script, self._confine = name, script, confine
    self._forget()
    os.register_at_fork(after_in_child=self._forget)

  def send(self, request: Any) -> None:
    """Writes one request."""
    if self.process is None or self.process.poll() is not None:
      self._start()
    assert self.process is not None and self.process.stdin is not None
    unsent = memoryview(f"{json.dumps(request)}\n".encode())
    while unsent:
      unsent = unsent[self.process.stdin.write(unsent) :]

  def receive(self) -> Any:
    """Waits for the next reply."""
    assert self.process is not None and self.process.stdout is not None
    with selectors.DefaultSelector() as selector:
      selector.register(self.process.stdout, selectors.EVENT_READ)
      if not selector.select(_SILENCE_SECONDS):
        raise WorkerError(f"The {self._name} worker was silent for {_SILENCE_SECONDS:.0f} s.")
    if line := self.process.stdout.readline():
      return json.loads(line)
    status = self.process.wait()
    self._log.seek(0)
    last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise WorkerError(f"The {self._name} worker exited with status {status}. {last_words}", status)

  @contextlib.contextmanager
  def exchange(self) -> Iterator[None]:
    """Holds the worker for one thread. If that is cut short, the worker is killed."""
    with self._lock:
      try:
        yield
      except BaseException:
        self.close()  # Otherwise a late reply would be taken for the next request's.
        raise

  def close(self) -> None:
    """Kills the worker, if there is one."""
    if self.process is not None:
      process, self.process = self.process, None
      with process, self._log:
        process.kill()

  def _forget(self) -> None:
    self._lock = threading.Lock()
    self.process = None

  def _start(self) -> None:
    self.close()
    self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the worker)
    # Not multiprocessing, which would fork JAX's threads or run the user's script again.
    self.process = subprocess.Popen(
      self._confine([sys.executable, "-P", str(self._script)]),
      stdin=subprocess.PIPE,
      stdout=subprocess.PIPE,
      stderr=self._log,
      bufsize=0,
      env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **REPEATABLE},
      start_new_session=True,  # Ctrl-C is for the trainer, which may still finish its step.
    )
    self.receive()
