"""Has a frozen model check and solve the variants, on a thread of its own."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rl_lm import hosts
from rl_lm.errors import UserError
from rl_lm.recipes.heapa.options import PROBLEM
from rl_lm.recipes.teachers import check_methods, check_ready
from rl_lm.rewards.judges import Failure, Judge, Reply, quoted
from rl_lm.rewards.maths import boxes, is_whole_gold, math_correct
from rl_lm.rollout.workers import Worker

_CLEAN = re.compile(r"<clean>(.*?)</clean>", re.DOTALL)
_STATED = re.compile(r"(?i)(?:=|\banswer(?: is:?|:))[\s*$]*(-?[0-9]+(?:[./][0-9]+)?)[\s*$.]*\Z")
_SEVERAL = re.compile(
  r"[0-9$] (?:or|and) [^\n]{0,12}\Z|\b(\w+) ?= ?[-0-9./]+\$?, \$?\1 ?=[^\n]{0,12}\Z"
)


class Verdict(NamedTuple):
  """What became of a variant.

  Attributes:
    outcome: `accepted`, or why not.
    problem: As it would be trained on.
    answer: The teacher's.
    reply: All that the teacher wrote, or why it could not be asked.
  """

  outcome: str
  problem: str
  answer: str = ""
  reply: str = ""


class Teacher:
  """The first host asks the judge, and every host gets its verdicts."""

  def __init__(self, judge: Judge, prompt: str, max_tokens: int) -> None:
    check_methods(judge, "teacher", "generate")
    hosts.on_first(lambda: check_ready(judge))
    self._judge, self._prompt, self._max_tokens = judge, prompt, max_tokens
    self._worker: Worker | None = None

  def begin(self, problems: Sequence[str]) -> Callable[[], list[Verdict]]:
    """Starts on the problems in the background. Call the result to wait for their verdicts."""
    worker = self._worker = self._worker or Worker("teacher", threaded=True)
    verdicts = worker.submit(lambda: self._ask(problems) if problems and hosts.is_first() else [])
    return lambda: hosts.on_first(verdicts.result)

  def stop(self) -> None:
    """Gives up the work in hand. A checkpoint has its problems, so a resume asks again."""
    worker, self._worker = self._worker, None
    if worker:  # Python may abort if it exits while a thread is within a device's program.
      worker.stop(5 if getattr(self._judge, "needs_timeout", True) else None)

  def _ask(self, problems: Sequence[str]) -> list[Verdict]:
    texts = (self._prompt.replace(PROBLEM, quoted({"problem": p})) for p in problems)
    chats = [[{"role": "user", "content": text}] for text in texts]
    with hosts.alone():
      hosts.check_stop()
      replies = list(self._judge.generate(chats, max_new_tokens=self._max_tokens))
    if len(replies) != len(chats) or not all(isinstance(r, Reply | Failure) for r in replies):
      raise UserError("The teacher's `generate` must return a Reply or a Failure for each prompt.")
    return [read_verdict(*pair) for pair in zip(problems, replies, strict=True)]


def read_verdict(problem: str, reply: Reply | Failure) -> Verdict:
  r"""Takes the one answer in `\boxed{}`, or else a number after a closing "=" or "answer is"."""
  if isinstance(reply, Failure):
    return Verdict("failed", problem, reply=reply.cause)
  text = reply.text.rpartition("</think>")[2].strip()
  if "unsolvable" in text.lower():
    return Verdict("unsolvable", problem, reply=reply.text)
  if clean := _CLEAN.search(text):
    copied, whole = ("".join(part.split()) for part in (clean[1], problem))
    # A weak teacher puts its solution there, or a word of the request.
    if copied not in whole or len(copied) < min(len(whole), 5):
      return Verdict("reworded", problem, reply=reply.text)
    problem, text = clean[1].strip(), text[clean.end() :]
  stated = None if _SEVERAL.search(text) else _STATED.search(text)
  answer, *others = set(boxes(text)) or [stated[1] if stated else ""]
  if reply.truncated or others or not is_whole_gold(answer):
    return Verdict("unanswered", problem, reply=reply.text)
  return Verdict("accepted", problem, answer, reply.text)


def agrees(verdict: Verdict, gold: str | None) -> bool | None:
  """Whether its answer is the gold one, or None if either is missing."""
  if verdict.outcome != "accepted" or gold is None:
    return None
  try:
    return verdict.answer == gold or math_correct(rf"\boxed{{{verdict.answer}}}", gold)
  except UserError:  # The run's own reward may read answers that are no mathematics.
    return None
