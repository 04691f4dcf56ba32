"""Rows of a table whose label depends on two of its columns, which only their names tell apart."""

import random
import string
from collections.abc import Iterator

from rl_lm.data.splits import split_of
from rl_lm.tasks.problem import Problem, shuffled


def comparisons(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields each of the split's rows of `level` digits once, with whether a is above b: y or n."""
  for index in shuffled(10**level, rng):
    row = dict(zip(string.ascii_lowercase, f"{index:0{level}}", strict=False))
    prompt = "".join(f"{name}{digit} " for name, digit in row.items()) + "a>b?"
    if split_of(prompt) == split:
      yield Problem(prompt, "y" if row["a"] > row["b"] else "n", row)
