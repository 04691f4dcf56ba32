"""Says whether the arms of a sweep differ by more than their seeds do."""

import math
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

# By arm and seed, each trial's named numbers.
Trials: TypeAlias = Mapping[str, Mapping[Any, Mapping[str, Any]]]

# A sweep is judged by the first of these that the most arms have. In each, more is better.
_HEADLINES = ("reward", "score", "train_reward")


class Lead(NamedTuple):
  """How far the leading arm is above another, with its 95% interval if they share two seeds."""

  arm: str
  mean: float
  interval: tuple[float, float] | None

  @property
  def is_clear(self) -> bool:
    """Whether the interval lies above 0."""
    return self.interval is not None and self.interval[0] > 0

  def __str__(self) -> str:
    ends = " ({:+.3f} to {:+.3f})".format(*self.interval) if self.interval else ""
    return f"{self.mean:+.3f}{ends}"


class Verdict(NamedTuple):
  """The arm with the highest mean of a figure, against each of the others."""

  figure: str
  leader: str
  leads: list[Lead]

  def __str__(self) -> str:
    if all(lead.mean == 0 and lead.interval in (None, (0, 0)) for lead in self.leads):
      return f"All arms have the same {self.figure} with every seed."
    said = f"{self.leader} has the highest {self.figure}"
    unclear = [lead.arm for lead in self.leads if not lead.is_clear]
    if not unclear:
      return f"{said}, and leads every other arm beyond seed noise."
    if len(unclear) == len(self.leads):
      return f"{said}, but leads no arm beyond seed noise."
    return f"{said}, but its lead over {' and '.join(unclear)} is within seed noise."


def judge(trials: Trials, figure: str = "") -> Verdict | None:
  """Pairs the arms by seed, which cancels what a seed's runs share, such as their warm start.

  Returns None unless two arms have the figure for a seed in common.
  """
  name = figure or max(_HEADLINES, key=lambda name: len(_values(trials, name)))
  values = _values(trials, name)
  if len(values) < 2 or not (seeds := set.intersection(*map(set, values.values()))):
    return None
  rows = {arm: [own[seed] for seed in sorted(seeds)] for arm, own in values.items()}
  best = rows.pop(leader := max(rows, key=lambda arm: math.fsum(rows[arm])))
  return Verdict(name, leader, [_lead(arm, best, row) for arm, row in rows.items()])


def _values(trials: Trials, name: str) -> dict[str, dict[Any, float]]:
  found = {
    arm: {seed: own[name] for seed, own in seeds.items() if own.get(name) is not None}
    for arm, seeds in trials.items()
  }
  return {arm: seeds for arm, seeds in found.items() if seeds}


def _lead(arm: str, best: list[float], other: list[float]) -> Lead:
  from scipy.special import stdtrit

  gaps = [a - b for a, b in zip(best, other, strict=True)]
  mean, count = statistics.fmean(gaps), len(gaps)
  if count < 2:
    return Lead(arm, mean, None)
  margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(gaps) / math.sqrt(count)
  return Lead(arm, mean, (mean - margin, mean + margin))
