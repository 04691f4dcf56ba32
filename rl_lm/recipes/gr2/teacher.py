"""Asks a teacher why a user chose an item, or which they will, through the judges' interface.

The teacher knows no semantic IDs. It cites items by short labels, which become their IDs.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rl_lm.recipes.gr2.catalog import without_tokens
from rl_lm.recipes.gr2.responses import numbers_in, repaired
from rl_lm.recipes.teachers import one_line, whole_sentences
from rl_lm.rewards.judges import Failure, Judge, Reply

FAILED, NEVER_RIGHT, NO_REASON = "failed", "never_right", "no_reason"
_STEPS = (
  "In a few sentences, give the pattern in the history, then the kind of item that it points to, "
  "then the candidate that fits. Cite items by their labels, such as [H1] or [C2]. End with a "
  "line that has `Ranking:` and the candidates' labels, the likeliest first. "
  'Begin with "The user seems".'  # Or a small teacher only repeats the lists.
)
_RANKING = re.compile(r"(?is)(.*)\branking\W{0,3}:(.*)")
_LABEL = re.compile(r"(\[[HC]\d+\])")


class Question(NamedTuple):
  """A list's titles, its target's number from 1, whether the teacher is told that, and a seed."""

  history: Sequence[str]
  candidates: Sequence[str]
  target: int
  told: bool
  seed: tuple[int, ...]


class Answer(NamedTuple):
  """A rationale and an order, after `tries`. Or else why it was `dropped`, with any `cause`."""

  tries: int
  reason: str = ""
  order: Sequence[int] = ()
  dropped: str = ""
  cause: str = ""


@dataclasses.dataclass(frozen=True)
class Teacher:
  """The fields after `judge` are the recipe's options."""

  judge: Judge
  tries: int
  temperature: float
  reason_tokens: int
  hints: str

  def __call__(self, questions: Sequence[Question]) -> list[Answer]:
    """Asks again until the first choice is the target and has a reason, or the tries run out."""
    answers: dict[int, Answer] = {}
    waiting = dict(enumerate(questions))
    for attempt in range(1, self.tries + 1):
      answers |= zip(waiting, self._try(list(waiting.values()), attempt), strict=True)
      waiting = {n: q for n, q in waiting.items() if answers[n].dropped in (NEVER_RIGHT, NO_REASON)}
      if not waiting:
        break
    return list(answers.values())

  def chat(self, question: Question) -> list[dict[str, str]]:
    """Returns what the teacher is asked."""
    shown = (
      "\n".join([f"{name}:", *(f"[{name[0]}{n}] {title}" for n, title in enumerate(titles, 1))])
      for name, titles in (("History", question.history), ("Candidates", question.candidates))
    )
    task = "Which candidate will the user choose next?"
    if question.told:
      task = f"The user chose [C{question.target}] next. Argue for it as if you did not know that."
    parts = *shown, self.hints, f"{task} {_STEPS}"
    return [{"role": "user", "content": "\n\n".join(filter(None, parts))}]

  def _try(self, questions: Sequence[Question], attempt: int) -> list[Answer]:
    room = 8 + 5 * max(len(question.candidates) for question in questions)
    replies = self.judge.generate(
      [self.chat(question) for question in questions],
      max_new_tokens=self.reason_tokens + room,
      temperature=self.temperature,
      seeds=[(*question.seed, attempt) for question in questions],
    )

    def answer(question: Question, reply: Reply | Failure) -> Answer:
      if isinstance(reply, Failure):
        return Answer(attempt, dropped=FAILED, cause=reply.cause)
      reason, given = _parted(reply)
      if not reason:
        return Answer(attempt, dropped=NO_REASON)
      order = [question.target] * question.told + given or self._choice(question, reason, attempt)
      if isinstance(order, Failure):
        return Answer(attempt, dropped=FAILED, cause=order.cause)
      if order[:1] != [question.target]:
        return Answer(attempt, dropped=NEVER_RIGHT)
      return Answer(attempt, reason, repaired(order, len(question.candidates)))

    return [answer(*pair) for pair in zip(questions, replies, strict=True)]

  def _choice(self, question: Question, reason: str, attempt: int) -> list[int] | Failure:
    """A small teacher seldom keeps to the form. Its first choice is then drawn from its odds."""
    if not hasattr(self.judge, "probabilities"):
      return []
    chat = [
      *self.chat(question),
      {"role": "assistant", "content": reason},
      {"role": "user", "content": "So which candidate is it? Reply with its number alone."},
    ]
    numbers = [str(number) for number in range(1, len(question.candidates) + 1)]
    if isinstance(chances := self.judge.probabilities([chat], numbers)[0], Failure):
      return chances
    noise = np.random.default_rng((*question.seed, attempt, 1)).gumbel(size=len(numbers))
    return [int(np.argmax(np.log(np.maximum(chances, 1e-300)) + self.temperature * noise)) + 1]


def with_citations(reason: str, ids: Mapping[str, str]) -> str:
  """Replaces each label that `ids` has, such as `[H1]`. Nothing else becomes a token."""
  return "".join(ids.get(part) or without_tokens(part) for part in _LABEL.split(reason))


def _parted(reply: Reply) -> tuple[str, list[int]]:
  """Returns the rationale, without a sentence that was cut off, and the numbers ranked after it."""
  if found := _RANKING.match(one_line(reply)):
    return found[1].rstrip(" *#`"), _ranked(found[2])
  return whole_sentences(reply), []


def _ranked(text: str) -> list[int]:
  """Reads labels, or else a bare list. The numbers of `1. Blue pen, 2 pack` are neither."""
  bare = re.fullmatch(r"[\W\d]*", text, re.ASCII)
  return numbers_in(" ".join(re.findall(r"\bC(\d+)\b", text)) or (text if bare else ""))
