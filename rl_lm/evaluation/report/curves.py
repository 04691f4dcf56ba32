"""The report's charts: every logged metric by step, and the spectra."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from rl_lm.evaluation.report.charts import Chart, line_chart
from rl_lm.evaluation.report.runs import Arm, RunLogs, Series

# A metric goes under the first heading that has a pattern for it, in the order of the patterns.
_HEADINGS = {
  "Main": "reward eval/.*/(score|reward) outcome/correct outcome/wrong outcome/abstain "
  "entropy length kl acceptance grad_norm",
  "Rewards and responses": "reward/.* outcome/.* flat_groups failed_rewards truncated "
  "completion_tokens",
  "Validation": "eval/.*",
  "Sampler against policy": ".*mismatch token_acceptance sampler_.* clip_.* staleness "
  "divergence/.*",
  "Estimated error bounds": "bound/unified bound/.*",
  "Optimizer and time": "loss skipped_updates spectrum_drift iso_.* .*_seconds",
  "Other": ".*",
}
_TREND_POINTS = 20


def metric_charts(arms: Sequence[Arm]) -> dict[str, list[Chart]]:
  """Returns the charts under their headings, the important ones first."""
  names = _names(run.metrics for arm in arms for run in arm.runs)
  flat = [name for name in names if _never_changes(name, arms)]
  names = [name for name in names if name not in flat]
  charts: dict[str, list[Chart]] = {}
  for heading, patterns in _HEADINGS.items():
    own = _names([n for n in names if re.fullmatch(p, n, re.DOTALL)] for p in patterns.split())
    names = [name for name in names if name not in own]
    charts[heading] = _charts(arms, own, lambda run: run.metrics)
  charts["Unchanging"] = _charts(arms, flat, lambda run: run.metrics)
  warm = _names(run.warm_start for arm in arms for run in arm.runs)
  charts["Warm start"] = _charts(arms, warm, lambda run: run.warm_start)
  return {heading: found for heading, found in charts.items() if found}


def spectrum_charts(arms: Sequence[Arm]) -> dict[str, list[Chart]]:
  """Returns the singular values, their change, and the drift by step, for each matrix."""
  names = _names(s for arm in arms for run in arm.runs for s in run.spectra.values())
  charts = {
    "Singular values, first (dashed) and last": [
      line_chart(
        name,
        _seeds(arms, name, lambda run: _spectrum(run, max)),
        _points(arms),
        along="rank",
        dashed=_seeds(arms, name, lambda run: _spectrum(run, min)),
      )
      for name in names
    ],
    "Size of the change in each, over the largest value": [
      line_chart(name, _seeds(arms, name, _last_change), _points(arms), along="rank", log=True)
      for name in names
    ],
  }
  if any(len(run.spectra) > 2 for arm in arms for run in arm.runs):  # Or it would be one point.
    charts["Drift: the greatest of those changes, by step"] = [
      line_chart(name, _seeds(arms, name, _drift), _points(arms), log=True) for name in names
    ]
  return {heading: list(filter(None, found)) for heading, found in charts.items() if any(found)}


def _names(groups: Iterable[Iterable[str]]) -> list[str]:
  return list(dict.fromkeys(name for group in groups for name in group))


def _never_changes(name: str, arms: Sequence[Arm]) -> bool:
  found = [run.metrics[name].y for arm in arms for run in arm.runs if name in run.metrics]
  return name != "reward" and max(map(len, found)) > 1 and not np.ptp(np.concatenate(found))


def _points(arms: Sequence[Arm]) -> int:
  """More lines get fewer points each, which keeps the chart legible and the page small."""
  return 160 if len(arms) == 1 else 40 if len(arms) <= 30 else 25


def _seeds(
  arms: Sequence[Arm], name: str, read: Callable[[RunLogs], Mapping[str, Series]]
) -> list[list[Series]]:
  return [[found[name] for found in map(read, arm.runs) if name in found] for arm in arms]


def _charts(
  arms: Sequence[Arm], names: Iterable[str], read: Callable[[RunLogs], Mapping[str, Series]]
) -> list[Chart]:
  trend = _TREND_POINTS if [len(arm.runs) for arm in arms] == [1] else 0
  found = (line_chart(name, _seeds(arms, name, read), _points(arms), trend=trend) for name in names)
  return list(filter(None, found))


def _by_rank(values: Mapping[str, np.ndarray]) -> dict[str, Series]:
  return {name: Series(np.arange(1.0, len(x) + 1), x) for name, x in values.items()}


def _spectrum(run: RunLogs, choose: Callable[..., int]) -> dict[str, Series]:
  return _by_rank(run.spectra.get(choose(run.spectra, default=0), {}))


def _change(run: RunLogs, step: int) -> dict[str, np.ndarray]:
  first, now = run.spectra[min(run.spectra)], run.spectra[step]
  return {
    name: np.abs(now[name] - old) / (old[0] or 1) for name, old in first.items() if name in now
  }


def _last_change(run: RunLogs) -> dict[str, Series]:
  return _by_rank(_change(run, max(run.spectra))) if len(run.spectra) > 1 else {}


def _drift(run: RunLogs) -> dict[str, Series]:
  found: dict[str, list[tuple[int, float]]] = {}
  for step in list(run.spectra)[1:]:
    for name, change in _change(run, step).items():
      found.setdefault(name, []).append((step, change.max()))
  return {name: Series(*np.array(pairs).T) for name, pairs in found.items()}
