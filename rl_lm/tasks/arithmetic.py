"""Sums and products whose difficulty shows in the number of digits."""

import random
from collections.abc import Iterator

from rl_lm.data.splits import split_of
from rl_lm.tasks.problem import Problem, shuffled


def sums(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields each of the split's sums of two `level`-digit numbers once, in random order."""
  for a, b in _pairs(_numbers(level), _numbers(level), split, rng):
    yield Problem(f"What is {a} + {b}?", str(a + b))


def products(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields each of the split's products of a `level`-digit number and a digit from 2 to 9."""
  for a, b in _pairs(_numbers(level), range(2, 10), split, rng):
    yield Problem(f"{a}*{b}=", str(a * b))


def sums_of_three(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields the split's sums of three `level`-digit numbers. Their orders all share a split."""
  numbers = _numbers(level)
  size = numbers.stop - numbers.start
  for index in shuffled(size**3, rng):
    terms = [numbers.start + index // size**place % size for place in range(3)]
    if split_of(str(sorted(terms))) == split:
      yield Problem("+".join(map(str, terms)) + "=", str(sum(terms)))


def sum_choices(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields `sums_of_three` as questions with four options, in which only the sum marks the key."""
  for prompt, answer, _ in sums_of_three(level, split, rng):
    # A block of four that holds the sum, wherever in it that falls.
    options = [int(answer) // 4 * 4 + place for place in rng.sample(range(4), 4)]
    listed = "".join(f"{letter}. {n}\n" for letter, n in zip("ABCD", options, strict=True))
    yield Problem(f"{prompt}\n{listed}", "ABCD"[options.index(int(answer))])


def sum_pairs(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields `sums_of_three` as pairs: the sum is chosen, and a number a little higher rejected."""
  for prompt, answer, _ in sums_of_three(level, split, rng):
    rejected = str(int(answer) + rng.randint(1, 9))
    yield Problem(prompt, answer, {"chosen": answer, "rejected": rejected})


def _numbers(digits: int) -> range:
  return range(0 if digits == 1 else 10 ** (digits - 1), 10**digits)


def _pairs(left: range, right: range, split: str, rng: random.Random) -> Iterator[tuple[int, int]]:
  """Yields the split's pairs of operands. A pair and its mirror image share a split."""
  height, width = left.stop - left.start, right.stop - right.start  # len() overflows at 2**63.
  for index in shuffled(height * width, rng):
    a, b = left.start + index // width, right.start + index % width
    if split_of(f"{a} {b}" if a < b else f"{b} {a}") == split:
      yield a, b
