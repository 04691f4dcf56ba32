"""Search relevance in miniature: grade an item against a query on two dimensions, and overall."""

import itertools
import random
import string
from collections.abc import Iterator

from rl_lm.data.splits import split_of
from rl_lm.tasks.problem import Problem


def graded_pairs(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields prompts such as `C4 f5`: the query's kind and size, then the item's.

  There are 2 * `level` kinds and as many sizes. `category` grades the distance between the kinds,
  and `attribute` that between the sizes. The answer is the lower of the two.
  """
  drawn = list(itertools.product(range(2 * level), repeat=4))
  rng.shuffle(drawn)
  for wanted_kind, wanted_size, kind, size in drawn:
    query = f"{string.ascii_uppercase[wanted_kind]}{wanted_size}"
    if split_of(prompt := f"{query} {string.ascii_lowercase[kind]}{size}") == split:
      grades = {"category": _grade(kind - wanted_kind), "attribute": _grade(size - wanted_size)}
      yield Problem(prompt, str(min(grades.values())), grades)


def _grade(distance: int) -> int:
  return max(1, 4 - abs(distance) // 2)
