"""Keeps math-verify in a process of its own, where a runaway expression can be killed."""

import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Any

from rl_lm.errors import UserError

_SCRIPT = Path(__file__).with_name("verifier_main.py")
# The deadline counts processor time. This only catches a worker that has stopped running.
_SILENCE_SECONDS = 300.0


class VerifierError(RuntimeError):
  """The worker failed for a reason that says nothing about the answer."""


class _Overran(VerifierError):
  """The worker used up its deadline."""


class Verifier:
  """One worker, started on first use and again after it is killed. Threads may share it.

  Attributes:
    deadline: Seconds of processor time for one answer. Start-up and waiting on a busy machine do
      not count, so load cannot turn a right answer into a wrong one.
  """

  _process: subprocess.Popen[bytes] | None
  _log: IO[bytes]

  def __init__(self, deadline: float = 5.0) -> None:
    self.deadline = deadline
    self._forget()
    os.register_at_fork(after_in_child=self._forget)

  def verify(self, answer: str, gold: str) -> bool | None:
    """Returns whether `answer` equals `gold`, or None if it holds no mathematics."""
    with self._lock:
      readable = False
      try:
        self._send([answer, gold, self.deadline])
        readable = self._receive()
        if readable:
          return self._receive()
      except _Overran:
        self.close()
        if readable:
          return False  # Were this an error, stalling the grader would dodge the penalty.
      except BaseException:
        self.close()  # Otherwise a late reply would be taken for the next answer's.
        raise
    raise UserError(
      f"The gold answer {gold[:80]!r} cannot be read as mathematics. Check data.answer_field, or"
      " use reward.name=binary with another reward.checker."
    )

  def close(self) -> None:
    """Kills the worker, if there is one."""
    if self._process is not None:
      process, self._process = self._process, None
      with process, self._log:
        process.kill()

  def _forget(self) -> None:
    self._lock = threading.Lock()
    self._process = None

  def _start(self) -> None:
    self.close()
    self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the worker)
    # Not multiprocessing, which would fork JAX's threads or run the user's script again.
    self._process = subprocess.Popen(
      [sys.executable, "-P", str(_SCRIPT)],
      stdin=subprocess.PIPE,
      stdout=subprocess.PIPE,
      stderr=self._log,
      bufsize=0,
      env={
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "PYTHONHASHSEED": "0",
        "OPENBLAS_NUM_THREADS": "1",  # Each thread's stack counts against the memory limit.
      },
      start_new_session=True,  # Ctrl-C is for the trainer, which may still finish its step.
    )
    self._receive()

  def _send(self, request: Any) -> None:
    if self._process is None or self._process.poll() is not None:
      self._start()
    assert self._process is not None and self._process.stdin is not None
    unsent = memoryview(f"{json.dumps(request)}\n".encode())
    while unsent:
      unsent = unsent[self._process.stdin.write(unsent) :]

  def _receive(self) -> Any:
    assert self._process is not None and self._process.stdout is not None
    with selectors.DefaultSelector() as selector:
      selector.register(self._process.stdout, selectors.EVENT_READ)
      if not selector.select(_SILENCE_SECONDS):
        raise VerifierError(f"The maths worker was silent for {_SILENCE_SECONDS:.0f} s.")
    if line := self._process.stdout.readline():
      return json.loads(line)
    status = self._process.wait()
    if status == -signal.SIGPROF:
      raise _Overran
    self._log.seek(0)
    last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
    raise VerifierError(f"The maths worker exited with status {status}. {last_words}")
