"""Recommendation in miniature: a shop whose items each lead on to a few others."""

import functools
import itertools
import random
from collections.abc import Iterator

from rl_lm.data.splits import split_of
from rl_lm.tasks.problem import Problem

CATALOG = "task:shoppers"
KINDS = ("pen", "ink", "pad", "box", "map", "cup")
_COLOURS = ("red", "tan", "blue", "grey")
_SIZES = ("small", "plain", "large")
_POPULARITY = (8, 5, 4, 3, 2)
_LOYALTY = 0.6


@functools.cache
def titles() -> dict[str, str]:
  """Returns the items by their ids. A title's first word is its kind."""
  words = itertools.product(KINDS, _COLOURS, _SIZES)
  return {str(number): " ".join(title) for number, title in enumerate(words)}


def kind_of(item: str) -> str:
  """Returns the kind of the item with this id."""
  return titles()[item].split()[0]


@functools.cache
def _companions(item: str) -> list[str]:
  """Those that may follow it, each of another kind, the most popular first."""
  rng = random.Random(f"{CATALOG}/{item}")
  kinds = rng.sample([kind for kind in KINDS if kind != kind_of(item)], len(_POPULARITY))
  return [rng.choice([other for other in titles() if kind_of(other) == kind]) for kind in kinds]


def visits(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields a user's `history` of `level` random items, and the `item` that they chose next.

  That is a companion of the last item: often the one of the same kind as the item before the last,
  and otherwise one by popularity. Counts of which item follows which show little of the kinds.
  """
  for number in itertools.count():
    history = rng.choices(list(titles()), k=level)
    offered = _companions(history[-1])
    usual = [item for item in offered if kind_of(item) == kind_of(history[-2])]
    (item,) = usual if usual and rng.random() < _LOYALTY else rng.choices(offered, _POPULARITY)
    if split_of(prompt := " ".join(history)) == split:
      fields = {"user": f"{split}-{level}-{number}", "history": history, "item": item}
      yield Problem(prompt, item, fields)
