"""Keeps math-verify in a process of its own, where a runaway expression can be killed."""

import signal
from pathlib import Path

from rl_lm.errors import UserError
from rl_lm.worker_process import WorkerError, WorkerProcess

VerifierError = WorkerError


class Verifier(WorkerProcess):
  """Compares answers. Threads may share it.

  Attributes:
    deadline: Seconds of processor time for one answer. Start-up and waiting on a busy machine do
      not count, so load cannot turn a right answer into a wrong one.
  """

  def __init__(self, deadline: float = 5.0) -> None:
    super().__init__("maths", Path(__file__).with_name("verifier_main.py"))
    self.deadline = deadline

  def verify(self, answer: str, gold: str) -> bool | None:
    """Returns whether `answer` equals `gold`, or None if it holds no mathematics."""
    readable = False
    try:
      with self.exchange():
        self.send([answer, gold, self.deadline])
        if readable := self.receive():
          return self.receive()
    except WorkerError as error:
      if error.status != -signal.SIGPROF:
        raise
      if readable:
        return False  # Were this an error, stalling the grader would dodge the penalty.
    raise UserError(
      f"The gold answer {gold[:80]!r} cannot be read as mathematics. Check data.answer_field, or"
      " use reward.name=binary with another reward.checker."
    )
