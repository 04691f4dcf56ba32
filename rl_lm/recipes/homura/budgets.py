"""A line's budget of syllables, and the reward for keeping to it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rl_lm.errors import UserError

BAND = (0.8, 0.9)
# Products such as 0.7 * 10 miss a whole number by rounding, just where the reward jumps.
_TOLERANCE = 1e-9


class Budget(NamedTuple):
  """The fewest and the most syllables that a translation may have. They may be fractions."""

  low: float
  high: float

  @property
  def whole_numbers(self) -> range:
    """The counts that fit."""
    return range(math.ceil(self.low - _TOLERANCE), math.floor(self.high + _TOLERANCE) + 1)


def usual_length(language: str) -> int:
  """Returns the mean characters of a line: Sand-Glass's, or three times that in an alphabet."""
  return 12 if language == "zh" else 36


def checked_band(key: str, band: Sequence[float]) -> tuple[float, float]:
  """Returns the band, or raises a `UserError` that names `key`."""
  match band:
    case [int() | float() as low, int() | float() as high] if 0 <= low <= high < math.inf and high:
      return low, high
  raise UserError(f"{key} is {band!r}, but must be a low and a high ratio, such as {BAND}.")


def dynamic_band(band: tuple[float, float], length: int, mean_length: float) -> tuple[float, float]:
  """Returns the ratios allowed for a source of `length` characters. A short one gets more room."""
  low, high = band
  if length >= mean_length:
    return low, high
  if 3 * length <= mean_length:
    return 0.6 * low, 1.4 * high
  return low * (0.4 + 0.5 * math.sqrt(length / mean_length)), high


def budget_of(
  syllables: float, length: int, mean_length: float, band: tuple[float, float] = BAND
) -> Budget:
  """Returns `syllables` times the dynamic band, widened if need be until some count fits."""
  low, high = (round(syllables * x, 10) for x in dynamic_band(band, length, mean_length))
  high = max(high, 1.0)
  return Budget(min(low, float(math.floor(high))), high)


def length_reward(
  syllables: int, source_syllables: int, budget: Budget, sharpness: float, farther: bool
) -> float:
  """Returns 1 within the budget, and else exp(-sharpness * d^2).

  d is the distance from the syllable ratio to the farther, or else the nearer, end of its band.
  """
  if syllables in budget.whole_numbers:
    return 1.0
  distances = [abs(syllables - end) / max(1, source_syllables) for end in budget]
  return math.exp(-sharpness * (max(distances) if farther else min(distances)) ** 2)
