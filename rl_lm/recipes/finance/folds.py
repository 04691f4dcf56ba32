"""Walk-forward splits: each fold trains on the past and trades the days that follow."""

import dataclasses
import itertools
from typing import NamedTuple

from rl_lm.errors import UserError


class Fold(NamedTuple):
  """Numbers of days, in order of time."""

  train: range
  validation: range
  test: range


@dataclasses.dataclass(frozen=True)
class Folds:
  """The config's section `folds`. The test blocks share out the days that the first fold leaves.

  Attributes:
    count: How many folds there are.
    train: The days that each trains on. With 0, four times a test block's.
    validation: The days for choosing settings. With 0, half a test block's.
    gap: The days left out on each side of the validation block.
  """

  count: int = 4
  train: int = 0
  validation: int = 0
  gap: int = 5

  def __post_init__(self) -> None:
    if self.gap < 1:
      raise UserError(
        f"folds.gap is {self.gap}, but must be at least 1: a day's reward is the next day's return."
      )
    if self.count < 1 or min(self.train, self.validation) < 0:
      raise UserError(f"folds.count must be at least 1, and no length below 0, but got {self}.")

  def over(self, days: int) -> list[Fold]:
    """Returns the folds of a market with that many days to trade on."""
    block = (days - 2 * self.gap) / (self.count + 4.5)
    train, validation = self.train or round(4 * block), self.validation or round(block / 2)
    first = train + validation + 2 * self.gap
    if min(train, validation, (days - first) // self.count) < 2:
      raise UserError(
        f"The market's {days} days are too few for {self}: each block needs at least 2. Give it "
        "more days, or lower folds.count, folds.train, folds.validation or folds.gap."
      )
    edges = [first + (days - first) * fold // self.count for fold in range(self.count + 1)]
    return [
      Fold(
        range(start - first, start - first + train),
        range(start - self.gap - validation, start - self.gap),
        range(start, stop),
      )
      for start, stop in itertools.pairwise(edges)
    ]
