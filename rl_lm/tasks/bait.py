"""Items to recommend: bait is clicked most but drives the user away, and a good item keeps them."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from rl_lm.data.splits import split_of
from rl_lm.tasks.problem import Problem


class Kind(NamedTuple):
  """The chances that an item is clicked, and that the user leaves after seeing it."""

  items: str
  click: float
  leaving: float


BAIT, GOOD = Kind("ABCDEFGH", 0.8, 0.5), Kind("abcdefgh", 0.5, 0.05)
DULL = Kind("stuvwxyz", 0.1, 0.25)
KINDS = {item: kind for kind in (BAIT, GOOD, DULL) for item in kind.items}


def visits(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields `level` candidates in any order: a bait, a good item, which is the answer, and duds."""
  seen, repeats = set(), 0
  while repeats < 1000:  # By then all, or nearly all, have been drawn.
    good = rng.choice(GOOD.items)
    items = [rng.choice(BAIT.items), good, *rng.sample(DULL.items, level - 2)]
    rng.shuffle(items)
    repeats = repeats + 1 if (prompt := "".join(items)) in seen else 0
    seen.add(prompt)
    if not repeats and split_of(prompt) == split:
      yield Problem(prompt, good, {"history": [], "candidates": items})
