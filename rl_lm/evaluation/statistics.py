"""Turns scored groups into rates, pass@k and 95% intervals."""

import collections
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_lm.errors import UserError
from rl_lm.types import Episode, Example, Group, Outcome

_Z = 1.959964  # 95% of a normal distribution lies within this many deviations.


class _Estimate(NamedTuple):
  mean: float | None
  interval: list[float] | None


def pass_at_k(n: int, c: int, k: int) -> float:
  """Returns the chance that k of n samples, drawn without replacement, include one of c right ones.

  This is the unbiased estimator 1 - C(n - c, k) / C(n, k).
  """
  if not 1 <= k <= n:
    raise UserError(f"pass@{k} needs k from 1 to the {n} samples of a prompt. Sample more of them.")
  if not 0 <= c <= n:
    raise ValueError(f"{c} of {n} samples cannot be correct.")
  return 1 - math.comb(n - c, k) / math.comb(n, k)


def summarize(
  groups: Sequence[Group],
  *,
  error_penalty: float,
  pass_at: Sequence[int] = (),
  level_field: str = "level",
  correct_at: float = 1.0,
) -> dict[str, Any]:
  """Returns the statistics of an evaluation, ready for JSON.

  Samples whose reward failed are counted in `invalid` and left out of everything else. A mean of
  nothing is None and has no interval. `wrong` includes `malformed`.

  Args:
    groups: For each example, its scored samples.
    error_penalty: `score` is correct - error_penalty * wrong.
    pass_at: The values of k to report pass@k for.
    level_field: The column that `by_level` is split on, if the examples have it.
    correct_at: The total from which a score that has no outcome counts as correct.
  """
  estimates = _estimates(groups, error_penalty, correct_at)
  estimates |= {f"pass@{k}": _pass_rate(groups, k, correct_at) for k in pass_at}
  samples = sum(len(group) for group in groups)
  summary: dict[str, Any] = {
    "examples": len(groups),
    "samples": samples,
    **{name: estimate.mean for name, estimate in estimates.items()},
    "invalid": samples - sum(len(_valid(group)) for group in groups),
    "intervals": {name: e.interval for name, e in estimates.items() if e.interval},
  }
  levels = collections.defaultdict(list)
  for group in groups:
    if (level := group[0].example.fields.get(level_field)) is not None:
      levels[str(level)].append(group)
  for level in sorted(levels, key=_natural_order):
    rates = _estimates(levels[level], error_penalty, correct_at)
    summary.setdefault("by_level", {})[level] = {
      "examples": len(levels[level]),
      **{name: rates[name].mean for name in ("correct", "wrong", "abstain", "score")},
    }
  return summary


def paired_gain(
  before_groups: Sequence[Group],
  after_groups: Sequence[Group],
  *,
  error_penalty: float,
  correct_at: float = 1.0,
) -> dict[str, Any]:
  """Returns the mean change in `score` over the same prompts, and its 95% interval.

  Pairing cancels the differences between prompts. A prompt with no valid sample on one side is
  left out, and both values are None if that leaves nothing. For a reward that neither grades nor
  keeps to 0 and 1, its own change is added as `reward`, with `reward_interval`.
  """
  before, after = (
    sorted(groups, key=lambda group: (_prompt_key(group[0].example), group[0].example.id))
    for groups in (before_groups, after_groups)
  )
  if [_prompt_key(g[0].example) for g in before] != [_prompt_key(g[0].example) for g in after]:
    raise ValueError("A paired gain needs the same prompts before and after.")

  def score(group: Group) -> float:
    return float(_scores(_outcomes(_valid(group), correct_at), error_penalty).mean())

  pairs = [
    (old, new) for old, new in zip(before, after, strict=True) if _valid(old) and _valid(new)
  ]
  gains = np.array([score(new) - score(old) for old, new in pairs])
  prompts = _prompt_ids([old for old, _ in pairs])
  # One imagined prompt at each extreme makes this Bonett and Price's interval for paired rates.
  gain = _estimate(gains, prompts, -1 - error_penalty, 1 + error_penalty, imagined=1.0)
  found = {"score": gain.mean, "interval": gain.interval}
  scores = [episode.score for pair in pairs for group in pair for episode in _valid(group)]
  if not any(s.outcome for s in scores) and {s.merit for s in scores} - {0, 1}:
    gains = np.array([_mean_reward(new) - _mean_reward(old) for old, new in pairs])
    span = np.ptp(np.array([s.total for s in scores]))
    found["reward"], found["reward_interval"] = _estimate(gains, prompts, -span, span, imagined=1.0)
  return found


def _mean_reward(group: Group) -> float:
  return np.array([episode.score.total for episode in _valid(group)]).mean()


def _estimate(
  values: np.ndarray,
  prompts: np.ndarray,
  low: float = 0.0,
  high: float = 1.0,
  imagined: float = _Z**2 / 2,
) -> _Estimate:
  """Returns the mean of values in [low, high], and an interval that treats prompts as the draws.

  The standard error is the cluster-robust one, after adding `imagined` prompts at each end of the
  range so that an outcome that was never seen is not ruled out. For one 0/1 sample a prompt, this
  is the Agresti-Coull interval.
  """
  if not len(values):
    return _Estimate(None, None)
  _, cluster, sizes = np.unique(prompts, return_inverse=True, return_counts=True)
  sums, weights = np.bincount(cluster, values) / sizes.mean(), sizes / sizes.mean()
  count = len(sizes) + 2 * imagined
  centre = (sums.sum() + imagined * (low + high)) / count
  squares = np.sum((sums - weights * centre) ** 2)
  squares += imagined * ((low - centre) ** 2 + (high - centre) ** 2)
  margin = _Z * math.sqrt(squares) / count
  ends = np.clip([centre - margin, centre + margin], low, high)
  return _Estimate(float(values.mean()), ends.tolist())


def _estimates(
  groups: Sequence[Group], error_penalty: float, correct_at: float
) -> dict[str, _Estimate]:
  valid = [_valid(group) for group in groups]
  episodes = [episode for group in valid for episode in group]
  prompts = np.repeat(_prompt_ids(groups), [len(group) for group in valid])
  outcomes = _outcomes(episodes, correct_at)
  correct, abstain = outcomes == Outcome.CORRECT, outcomes == Outcome.ABSTAIN
  totals = np.array([episode.score.total for episode in episodes], float)
  # A reward's range is unknown. Use the one seen, or that of pass and fail if nothing varied.
  seen = totals if len(np.unique(totals)) > 1 else np.append(totals, [0.0, 1.0])
  return {
    "correct": _estimate(correct, prompts),
    "wrong": _estimate(~correct & ~abstain, prompts),
    "abstain": _estimate(abstain, prompts),
    "malformed": _estimate(outcomes == Outcome.MALFORMED, prompts),
    "conditional_accuracy": _estimate(correct[~abstain], prompts[~abstain]),
    "score": _estimate(_scores(outcomes, error_penalty), prompts, low=0.0 - error_penalty),
    "reward": _estimate(totals, prompts, seen.min(), seen.max()),
    "truncated": _estimate(np.array([episode.truncated for episode in episodes]), prompts),
  }


def _pass_rate(groups: Sequence[Group], k: int, correct_at: float) -> _Estimate:
  # Failed rewards may leave a group short of k. Having sampled too few is the user's mistake.
  kept = [group for group in groups if not len(_valid(group)) < k <= len(group)]
  hits = [_outcomes(_valid(group), correct_at) == Outcome.CORRECT for group in kept]
  return _estimate(np.array([pass_at_k(len(h), int(h.sum()), k) for h in hits]), _prompt_ids(kept))


def _valid(group: Group) -> list[Episode]:
  return [e for e in group if e.score.total is not None and math.isfinite(e.score.total)]


def _outcomes(episodes: Sequence[Episode], correct_at: float) -> np.ndarray:
  passed = np.array([episode.score.merit for episode in episodes], float) >= correct_at
  by_total = np.where(passed, Outcome.CORRECT, Outcome.WRONG)
  return np.array([e.score.outcome or o for e, o in zip(episodes, by_total, strict=True)], str)


def _scores(outcomes: np.ndarray, error_penalty: float) -> np.ndarray:
  answered = np.where(outcomes == Outcome.CORRECT, 1.0, 0.0 - error_penalty)
  return np.where(outcomes == Outcome.ABSTAIN, 0.0, answered)


def _prompt_key(example: Example) -> str:
  # The same words about another picture are another question.
  return repr((example.prompt, example.id if len(example.media) else None))


def _prompt_ids(groups: Sequence[Group]) -> np.ndarray:
  """Numbers the groups so that those with an identical prompt share a number."""
  ids: dict[str, int] = {}
  return np.array([ids.setdefault(_prompt_key(g[0].example), len(ids)) for g in groups], int)


def _natural_order(level: str) -> str:
  return re.sub(r"\d+", lambda number: number[0].zfill(20), level)
