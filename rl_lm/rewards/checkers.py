"""Checkers compare an answer with the gold one: right, wrong, or None for unreadable."""

import unicodedata
from collections.abc import Callable, Mapping
from typing import TypeAlias

from rl_lm.errors import UserError
from rl_lm.rewards.choices import check_choice
from rl_lm.rewards.maths import check_math, gold_answer
from rl_lm.rewards.notation import plain_integer

Checker: TypeAlias = Callable[[str, str], bool | None]

_APOSTROPHES = str.maketrans(dict.fromkeys("\u2018\u2019\u02bc\u00b4`", "'"))


def fold(text: str) -> str:
  """Removes differences of case, spacing, apostrophe style, composition and a final full stop."""
  text = unicodedata.normalize("NFC", text.translate(_APOSTROPHES).casefold())
  return " ".join(text.split()).removesuffix(".").rstrip()


def check_integer(answer: str, gold: str) -> bool | None:
  """Accepts exactly one integer, with nothing round it."""
  expected = plain_integer(gold_answer(gold))
  if expected is None:
    raise UserError(f"The gold answer {gold[:80]!r} is not an integer. Set reward.checker=math.")
  given = plain_integer(answer)
  return None if given is None else given == expected


def check_exact(answer: str, gold: str) -> bool | None:
  """Compares folded text."""
  if not fold(gold):
    raise UserError("The gold answer is empty. Check data.answer_field and the row.")
  return fold(answer) == fold(gold) if fold(answer) else None


def check_knights_knaves(answer: str, gold: str) -> bool | None:
  """Requires a role for every person."""
  from rl_lm.tasks.knights_knaves import check_roles

  return check_roles(answer, gold)


CHECKERS: Mapping[str, Checker] = {
  "math": check_math,
  "integer": check_integer,
  "exact": check_exact,
  "choice": check_choice,
  "knights_knaves": check_knights_knaves,
}
