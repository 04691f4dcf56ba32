"""Makes statements of questions' options, and deals them into new questions."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np

from rl_lm.data.option_sets import braced, listed
from rl_lm.errors import UserError
from rl_lm.options import check_within
from rl_lm.rewards.choices import read_choice_set
from rl_lm.types import Example

STATEMENT = "{stem} Answer: {option}"
ASK_TRUE = "Which of these statements are true?"
ASK_FALSE = "Which of these statements are false?"

_REFERS_TO_OTHERS = re.compile(
  r"(?i:\b(?:all|none|both|neither|any|either) of (?:the )?(?:above|these|them|options|choices)\b)"
  r"|(?i:^\W*(?:both|neither)\W*$)"
  r"|^\W*(?i:both |either |neither |options? |only )?\(?[A-Z]\)?(?:(?:,|,? and|,? n?or| &) "
  r"\(?[A-Z]\)?)+(?: only)?\W*$"
)


class Statement(NamedTuple):
  """One option with its stem. `source` names its question and letter."""

  text: str
  true: bool
  source: str


@dataclasses.dataclass(frozen=True)
class Dealer:
  """The wording of new questions.

  Attributes:
    statement: A template with `{option}`, and usually `{stem}`.
    ask_true: The stem of a new question.
    ask_false: That of a flipped one, whose answer is the false statements.
    flip: The chance that one is flipped.
  """

  statement: str = STATEMENT
  ask_true: str = ASK_TRUE
  ask_false: str = ASK_FALSE
  flip: float = 0.5

  def __post_init__(self) -> None:
    if "{option}" not in self.statement:
      raise UserError(f"clarity.statement is {self.statement!r}, but must hold {{option}}.")
    check_within(0, 1, "clarity", flip=self.flip)
    if self.flip and self.ask_true.strip() == self.ask_false.strip():
      raise UserError("clarity.ask_true and clarity.ask_false must differ, or clarity.flip be 0.")

  def statements(self, example: Example) -> list[Statement]:
    """Returns one for each option, on a line of its own."""
    gold, found = read_choice_set(example.answer or "") or (), []
    for letter, option in example.fields["options"].items():
      values = {"{stem}": example.fields["stem"], "{option}": option}
      parts = re.split(r"(\{stem\}|\{option\})", self.statement)
      text = " ".join("".join(str(values.get(part, part)) for part in parts).split())
      found.append(Statement(text, letter in gold, f"{example.id} {letter}"))
    return found

  def question(self, statements: Sequence[Statement], flipped: bool) -> dict[str, Any]:
    """Returns the row of the question that has these statements as its options."""
    lettered = dict(zip(ascii_uppercase, statements, strict=False))
    options = {letter: statement.text for letter, statement in lettered.items()}
    stem = self.ask_false if flipped else self.ask_true
    return {
      "prompt": f"{stem}\n{listed(options)}",
      "answer": braced(letter for letter, s in lettered.items() if s.true != flipped),
      "stem": stem,
      "options": options,
      "sources": [statement.source for statement in statements],
    }

  def deal(
    self, hands: Sequence[Sequence[Statement]], random: np.random.Generator
  ) -> list[dict[str, Any]]:
    """Pools the questions' statements, and returns as many questions, of the same sizes."""
    pool = [statement for hand in hands for statement in hand]
    deck = (pool[place] for place in random.permutation(len(pool)))
    return [
      self.question(list(itertools.islice(deck, len(hand))), bool(random.random() < self.flip))
      for hand in hands
    ]


def stands_alone(example: Example) -> bool:
  """Whether no option, as "None of the above" does, needs the others to mean anything."""
  return not any(map(_REFERS_TO_OTHERS.search, example.fields["options"].values()))
