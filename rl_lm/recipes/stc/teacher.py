"""Asks a teacher for solutions and for critiques of their steps, through the judges' interface."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rl_lm.recipes.parts import shared_out
from rl_lm.recipes.stc.markup import SEPARATOR
from rl_lm.recipes.teachers import whole_sentences
from rl_lm.rewards.judges import Failure, Judge, Reply, quoted
from rl_lm.types import Messages

SECTION = "teacher"
STEP, FINAL_ANSWER = "the step", "the final answer"

_SOLVE = "Work step by step, with a blank line between steps, and end with the final answer."


class Question(NamedTuple):
  """Asks about step `place` of a solution, with a seed. `told` is a verdict to explain."""

  problem: str
  steps: Sequence[str]
  place: int
  seed: tuple[int, ...]
  told: bool | None = None

  @property
  def subject(self) -> str:
    """RL compares the last verdict with the outcome, so that is what it must be about."""
    return FINAL_ANSWER if self.place == len(self.steps) - 1 else STEP

  def chat(self) -> list[dict[str, str]]:
    """It shows neither the later steps nor the gold answer, which the policy will not have."""
    texts = {
      "problem": self.problem,
      "earlier": SEPARATOR.join(self.steps[: self.place]),
      "step": self.steps[self.place],
    }
    shown = quoted({name: text for name, text in texts.items() if text})
    given = "Take earlier steps as given. " if self.subject == STEP and self.place else ""
    task = f"{given}In one or two sentences, check whether {self.subject} is right."
    if self.told is not None:
      verdict = f"{self.subject.capitalize()} is {'right' if self.told else 'wrong'}."
      task = f"{verdict} In one or two sentences, say so and explain why."
    return [{"role": "user", "content": f"{shown}\n\n{task}"}]


@dataclasses.dataclass(frozen=True)
class Teacher:
  """The hosts share its work out. The fields after `judge` are the recipe's options."""

  judge: Judge
  temperature: float
  justification_tokens: int

  def solve(
    self, problems: Sequence[str], seeds: Sequence[tuple[int, ...]], limit: int
  ) -> list[Reply | Failure]:
    """Returns a solution of at most `limit` tokens to each problem."""
    chats = [[{"role": "user", "content": f"{problem}\n\n{_SOLVE}"}] for problem in problems]
    return shared_out(list(zip(chats, seeds, strict=True)), lambda own: self._generate(own, limit))

  def critique(self, questions: Sequence[Question]) -> list[tuple[str, int] | Failure]:
    """Returns each step's justification and verdict."""
    return shared_out(questions, self._critique)

  def _critique(self, questions: Sequence[Question]) -> list[tuple[str, int] | Failure]:
    """The verdict is a second question, so that no teacher has to keep to a form."""
    replies = self._generate([(q.chat(), q.seed) for q in questions], self.justification_tokens)
    reasons = [reply if isinstance(reply, Failure) else whole_sentences(reply) for reply in replies]
    chats = [
      [
        *question.chat(),
        {"role": "assistant", "content": why},
        {"role": "user", "content": f"So is {question.subject} right? Reply Yes or No."},
      ]
      for question, why in zip(questions, reasons, strict=True)
      if isinstance(why, str) and question.told is None
    ]
    chances = iter(self.judge.probabilities(chats, ["Yes", "No"]) if chats else ())

    def finished(question: Question, why: str) -> tuple[str, int] | Failure:
      if question.told is not None:  # A small model says Yes even after explaining the mistake.
        return why, int(question.told)
      found = next(chances)
      return found if isinstance(found, Failure) else (why, self._draw(found, question.seed))

    return [
      why if isinstance(why, Failure) else finished(question, why)
      for question, why in zip(questions, reasons, strict=True)
    ]

  def _generate(
    self, asked: Sequence[tuple[Messages, tuple[int, ...]]], limit: int
  ) -> Sequence[Reply | Failure]:
    chats, seeds = [chat for chat, _ in asked], [seed for _, seed in asked]
    return self.judge.generate(
      chats, max_new_tokens=limit, temperature=self.temperature, seeds=seeds
    )

  def _draw(self, chances: np.ndarray, seed: tuple[int, ...]) -> int:
    """Draws at the temperature, as if the teacher had written the word."""
    yes, no = (math.log(chance) if chance > 0 else -math.inf for chance in chances)
    return int(yes - no >= self.temperature * np.random.default_rng((*seed, 1)).logistic())
