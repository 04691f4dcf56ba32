"""Says whether the arms of a sweep differ by more than their seeds do."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

# By arm and seed, each trial's named numbers.
Trials: TypeAlias = Mapping[str, Mapping[Any, Mapping[str, Any]]]

_SHAPE_A_SCORE = ("data.eval", "reward.error_penalty", "reward.checker")
# A sweep is judged by the first of these that the most trials have. In each, more is better.
# Arms that differ in one of its keys measure different things by that name.
_HEADLINES = {
  "reward": (*_SHAPE_A_SCORE, "reward.name"),
  "score": _SHAPE_A_SCORE,
  "train_reward": ("data.train", "reward.name", "reward.error_penalty", "reward.checker"),
}


class Lead(NamedTuple):
  """How far the leading arm is above another, with a 95% interval if that varies by seed."""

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
  """The arm with the highest mean of a figure, against each of the others.

  Attributes:
    seeds: How many all the compared arms have.
    lacking: The arms without the figure.
    unlike: Config keys by which it means different things in the arms. Then there are no leads.
  """

  figure: str
  leader: str = ""
  leads: Sequence[Lead] = ()
  seeds: int = 0
  lacking: Sequence[str] = ()
  unlike: Sequence[str] = ()

  def __str__(self) -> str:
    if self.unlike:
      keys = " and ".join(self.unlike)
      return f"No verdict: the arms differ in {keys}, which changes what {self.figure} means."
    left_out = f" It is missing for {' and '.join(self.lacking)}." if self.lacking else ""
    if all(lead.mean == 0 and not lead.interval for lead in self.leads):
      return f"The arms have the same {self.figure} with every seed.{left_out}"
    kinds = {
      "beyond seed noise over": [x.arm for x in self.leads if x.is_clear],
      "within seed noise over": [x.arm for x in self.leads if x.interval and not x.is_clear],
      "without a spread to judge it by over": [x.arm for x in self.leads if not x.interval],
    }
    leads = ", and ".join(f"{kind} {' and '.join(arms)}" for kind, arms in kinds.items() if arms)
    seeds = f"{self.seeds} seed{'s' * (self.seeds > 1)}"
    return f"{self.leader} has the highest {self.figure} in {seeds}.{left_out} Its lead is {leads}."


def judge(
  trials: Trials, figure: str = "", configs: Sequence[Mapping[str, Any]] = ()
) -> Verdict | None:
  """Pairs the arms by seed, which cancels what a seed's runs share, such as their warm start.

  `configs` are the trials', by dotted key. Returns None unless two arms have the figure for a seed
  in common.
  """
  name = figure or max(_HEADLINES, key=lambda name: sum(map(len, _values(trials, name).values())))
  values = _values(trials, name)
  if len(values) < 2 or not (seeds := set.intersection(*map(set, values.values()))):
    return None
  if unlike := [key for key in _HEADLINES.get(name, ()) if _differ(configs, key)]:
    return Verdict(name, unlike=unlike)
  rows = {arm: [own[seed] for seed in sorted(seeds)] for arm, own in values.items()}
  best = rows.pop(leader := max(rows, key=lambda arm: math.fsum(rows[arm])))
  leads = [_lead(arm, best, row) for arm, row in rows.items()]
  return Verdict(name, leader, leads, len(seeds), [arm for arm in trials if arm not in values])


def _differ(configs: Sequence[Mapping[str, Any]], key: str) -> bool:
  return any(config.get(key) != configs[0].get(key) for config in configs)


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
  if max(gaps) - min(gaps) <= 1e-9 * abs(mean):  # Rates over few prompts can agree by chance.
    return Lead(arm, mean, None)
  margin = float(stdtrit(count - 1, 0.975)) * statistics.stdev(gaps) / math.sqrt(count)
  return Lead(arm, mean, (mean - margin, mean + margin))
