"""Counting a letter. A small model learns it quickly, and errs more the longer the word."""

import random
from collections.abc import Iterator

from rl_lm.data.splits import split_of
from rl_lm.tasks.problem import Problem, shuffled

_LETTERS = "abcd"


def letter_counts(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields each of the split's words of `level` letters once, with how many of them are `a`."""
  size = len(_LETTERS)
  for index in shuffled(size**level, rng):
    word = "".join(_LETTERS[index // size**place % size] for place in range(level))
    if split_of(word) == split:
      yield Problem(f"{word}=", str(word.count("a")))
