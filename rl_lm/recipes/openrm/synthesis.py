"""Has a teacher write a question, a right answer and a wrong one from a passage."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rl_lm.errors import UserError
from rl_lm.options import check_at_least, check_within
from rl_lm.recipes.teachers import one_line
from rl_lm.rewards.judges import Failure, Judge, quoted
from rl_lm.types import Messages

# A pair in the making: `passage` and `seed`, then each text, or why it was `dropped`.
Draft: TypeAlias = dict[str, Any]
FAILED = "teacher_failed"

_ASK = (
  "Write one short question about a fact in the passage. It must name its subject, since the "
  "reader cannot see the passage. Reply with the question alone."
)
_ANSWER = (
  "Answer the question from the passage in one or two sentences. Do not mention the passage."
)
_CHECK = "Going by the passage, is the response a correct answer to the question? Reply Yes or No."


@dataclasses.dataclass(frozen=True)
class Synthesis:
  """How pairs are made. The fields are options of the recipe, which describes them."""

  altered_facts: int = 1
  unaided: float = 0.5
  length_ratio: float = 1.5
  margin: float = 0.5
  temperature: float = 0.7
  teacher_tokens: int = 128

  def __post_init__(self) -> None:
    check_at_least(1, "openrm", altered_facts=self.altered_facts)
    check_within(0, 1, "openrm", unaided=self.unaided)
    check_within(1, math.inf, "openrm", length_ratio=self.length_ratio)
    check_within(0, 0.99, "openrm", margin=self.margin)
    check_within(0, 100, "openrm", temperature=self.temperature)
    check_at_least(1, "openrm", teacher_tokens=self.teacher_tokens)

  def __call__(self, teacher: Judge, given: Sequence[Draft]) -> list[Draft]:
    """Returns each draft with `prompt`, `chosen`, `rejected` and `kind`, or with `dropped`."""
    drafts = [
      {**d, "kind": "unaided" if _coin(d["seed"]) < self.unaided else "altered"} for d in given
    ]
    steps = {"prompt": _question, "chosen": _right_answer, "rejected": self._wrong_answer}
    for number, (field, request) in enumerate(steps.items(), 1):
      if live := _live(drafts):
        self._write(teacher, live, field, request, number)
    for draft in _live(drafts):
      shorter, longer = sorted(len(draft[side]) for side in ("chosen", "rejected"))
      if _words(draft["chosen"]) == _words(draft["rejected"]):
        draft["dropped"] = "same_words"
      elif longer > self.length_ratio * shorter:
        draft["dropped"] = "unequal_lengths"
    if live := _live(drafts):
      self._check(teacher, live)
    return drafts

  def _wrong_answer(self, draft: Draft) -> Messages:
    if draft["kind"] == "unaided":
      words = len(draft["chosen"].split())
      task = f"Answer the question in about {words} words. If unsure, guess with confidence."
      return _chat({"question": draft["prompt"]}, task)
    facts = "one fact" if self.altered_facts == 1 else f"{self.altered_facts} facts"
    task = (
      f"Rewrite the response with {facts} changed, so that it is plausible but wrong. Keep all "
      "the other words. Reply with the new response alone."
    )
    return _chat({"question": draft["prompt"], "response": draft["chosen"]}, task)

  def _write(
    self,
    teacher: Judge,
    drafts: Sequence[Draft],
    field: str,
    request: Callable[[Draft], Messages],
    number: int,
  ) -> None:
    replies = teacher.generate(
      [request(draft) for draft in drafts],
      max_new_tokens=self.teacher_tokens,
      temperature=self.temperature,
      seeds=[(*draft["seed"], number) for draft in drafts],
    )
    for draft, reply in zip(drafts, replies, strict=True):
      if isinstance(reply, Failure):
        draft.update(dropped=FAILED, error=reply.cause)
        continue
      # As one line, so that layout cannot tell the two answers apart.
      draft[field] = one_line(reply)
      if reply.truncated or not draft[field]:
        draft["dropped"] = "unfinished"

  def _check(self, teacher: Judge, drafts: Sequence[Draft]) -> None:
    """A weak teacher says Yes to nearly everything, so its two chances are compared."""
    chats = [
      _chat({"passage": d["passage"], "question": d["prompt"], "response": d[side]}, _CHECK)
      for d in drafts
      for side in ("chosen", "rejected")
    ]
    found = teacher.probabilities(chats, ["Yes", "No"])
    for draft, *both in zip(drafts, found[::2], found[1::2], strict=True):
      match both:
        case [Failure(cause), _] | [_, Failure(cause)]:
          draft.update(dropped=FAILED, error=cause)
        case [np.ndarray() | list() | tuple() as right, np.ndarray() | list() | tuple() as wrong]:
          if not right[0] - wrong[0] > self.margin:
            draft["dropped"] = "not_told_apart"
        case _:
          raise UserError(f"The teacher gave {both!r:.200}, and not the chances of Yes and No.")


def _question(draft: Draft) -> Messages:
  return _chat({"passage": draft["passage"]}, _ASK)


def _right_answer(draft: Draft) -> Messages:
  return _chat({"passage": draft["passage"], "question": draft["prompt"]}, _ANSWER)


def _chat(texts: Mapping[str, str], task: str) -> Messages:
  return [{"role": "user", "content": f"{quoted(texts)}\n\n{task}"}]


def _live(drafts: Sequence[Draft]) -> list[Draft]:
  return [draft for draft in drafts if "dropped" not in draft]


def _coin(seed: Sequence[int]) -> float:
  return np.random.default_rng(seed).random()


def _words(text: str) -> list[str]:
  return [word.rstrip(".,;:!?") for word in text.casefold().split()]
