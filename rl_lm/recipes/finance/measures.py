"""What a sequence of positions earned, after costs."""

import math
from collections.abc import Sequence

import numpy as np

POSITIONS = (-1, 0, 1)
DAYS_A_YEAR = 252


def net_return(position: int, held: int, next_change: float, cost: float) -> float:
  """Returns g = a * r - cost * |a - the position before|."""
  return position * next_change - cost * abs(position - held)


def sharpe(gains: Sequence[float] | np.ndarray) -> float:
  """Returns sqrt(252) * mean / the sample standard deviation, or 0 if the gains never vary."""
  if np.ptp(gains) == 0:  # Equal numbers may have a deviation of 1e-19, from rounding.
    return 0.0
  return float(math.sqrt(DAYS_A_YEAR) * np.mean(gains) / np.std(gains, ddof=1))


def measures(gains: Sequence[float], trades: Sequence[int]) -> dict[str, float]:
  """Sums up the days' net returns and changes of position.

  `sharpe_error` is the standard error for independent, normal days. Wealth that is lost stays lost.
  """
  wealth = np.cumprod(np.maximum(np.r_[1.0, 1 + np.asarray(gains)], 0))
  ratio = sharpe(gains)
  return {
    "sharpe": ratio,
    "sharpe_error": math.sqrt((DAYS_A_YEAR + ratio**2 / 2) / len(gains)),
    "wealth": float(wealth[-1]),
    "drawdown": float(np.max(1 - wealth / np.maximum.accumulate(wealth))),
    "turnover": float(np.mean(np.abs(trades))),
  }
