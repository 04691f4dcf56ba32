"""The report's evaluations: before and after with intervals, and outcomes by difficulty."""

import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rl_lm.evaluation.report.charts import Axis
from rl_lm.evaluation.report.runs import Arm, RunLogs, number, section
from rl_lm.evaluation.verdicts import judge

Summary: TypeAlias = Mapping[str, Any]

_WHEN = ("before", "after")
_OUTCOMES = ("correct", "abstain", "wrong")
_MAIN = ("score", "correct", "wrong", "abstain", "reward")
_MOST_LEVELS = 24


class Estimate(NamedTuple):
  """One run's value with its 95% interval, or the mean over seeds with their deviation."""

  mean: float
  low: float
  high: float
  value: str
  spread: str


class Table(NamedTuple):
  """Rows of cells, each led by the number of its arm, or by None."""

  header: Sequence[str]
  rows: Sequence[tuple[int | None, Sequence[Any]]]


class Measure(NamedTuple):
  """One figure of a test set: by arm, its estimates `before` and `after`."""

  name: str
  axis: Axis
  arms: Mapping[int, Mapping[str, Estimate]]


class Bar(NamedTuple):
  """An outcome's share of a stacked bar, in percent."""

  outcome: str
  start: float
  share: float


class SetResults(NamedTuple):
  """What is shown of one test set. `levels` is by arm, level, and `before` or `after`."""

  name: str
  measures: Sequence[Measure]
  gains: Mapping[int, Estimate]
  table: Table
  levels: Mapping[int, Mapping[str, Mapping[str, Sequence[Bar]]]]


def by_set(arms: Sequence[Arm]) -> list[SetResults]:
  """Returns the results on every test set that any run has."""
  runs = [run for arm in arms for run in arm.runs]
  names = dict.fromkeys(name for run in runs for when in _WHEN for name in _sets(run, when))
  return [_set_results(name, arms) for name in names]


def study_figures(arms: Sequence[Arm]) -> Table | None:
  """Returns the figures that a sweep itself found."""
  trials = [list(arm.figures.values()) for arm in arms]
  names = _numeric_keys(itertools.chain(*trials))
  rows = [
    (place, [arms[place].name, len(own), *(_estimate(own, name) for name in names)])
    for place, own in enumerate(trials)
    if _numeric_keys(own)
  ]
  return Table(["", "seeds", *names], rows) if names else None


def verdict(arms: Sequence[Arm]) -> tuple[str, Table] | None:
  """Returns a sentence on which arm of a sweep leads, and a table of by how much."""
  trials = {
    arm.name: {seed: {k: number(x) for k, x in own.items()} for seed, own in arm.figures.items()}
    for arm in arms
  }
  configs = [run.config for arm in arms for run in arm.runs if run.config]
  if not (found := judge(trials, configs=configs)):
    return None
  places = {arm.name: place for place, arm in enumerate(arms)}
  rows = [(places[lead.arm], [lead.arm, str(lead)]) for lead in found.leads]
  return str(found), Table(["lead over", "paired by seed, with its 95% interval"], rows)


def _sets(run: RunLogs, when: str) -> Mapping[str, Summary]:
  whole = section(run.results, when)
  return section(whole, "sets") or ({"test": whole} if whole else {})


def _set_results(name: str, arms: Sequence[Arm]) -> SetResults:
  found = {
    (place, when): summaries
    for (place, arm), when in itertools.product(enumerate(arms), _WHEN)
    if (summaries := [s for run in arm.runs if (s := section(_sets(run, when), name))])
  }
  keys = _numeric_keys(itertools.chain(*found.values()))
  main = [key for key in _MAIN if key in keys]
  keys = main + [key for key in keys if key not in main]
  cells = {row: {key: _estimate(seeds, key) for key in keys} for row, seeds in found.items()}
  measures = [m for key in main if not _says_nothing(key, cells) and (m := _measure(key, cells))]
  rows = [
    (place, [arms[place].name, when, len(found[place, when]), *own.values()])
    for (place, when), own in cells.items()
  ]
  gains = {place: gain for place, arm in enumerate(arms) if (gain := _gain(arm, name))}
  return SetResults(name, measures, gains, Table(["", "", "runs", *keys], rows), _levels(found))


def _says_nothing(key: str, cells: Mapping[Any, Mapping[str, Estimate | None]]) -> bool:
  """Whether this is an abstention that never happens, or a reward that repeats another figure."""

  def column(name: str) -> list[float]:
    return [round(e.mean, 6) for own in cells.values() if (e := own.get(name))]

  if key == "reward":
    return column(key) in (column("score"), column("correct"))
  return key == "abstain" and not any(column(key))


def _measure(key: str, cells: Mapping[tuple[int, str], Mapping[str, Any]]) -> Measure | None:
  arms: dict[int, dict[str, Estimate]] = {}
  for (place, when), own in cells.items():
    if own[key]:
      arms.setdefault(place, {})[when] = own[key]
  ends = [estimate[:3] for pair in arms.values() for estimate in pair.values()]
  return Measure(key, Axis.around(np.array(ends)), arms) if arms else None


def _gain(arm: Arm, name: str) -> Estimate | None:
  """`eval.json` has the paired gain of the first set only."""
  firsts = (run for run in arm.runs if next(iter(_sets(run, "after")), None) == name)
  gains = (section(run.results, "gain") for run in firsts)
  return _estimate([{**g, "intervals": {"score": g.get("interval")}} for g in gains], "score")


def _levels(found: Mapping[tuple[int, str], Sequence[Summary]]) -> dict[int, Any]:
  arms: dict[int, dict[str, dict[str, list[Bar]]]] = {}
  for (place, when), seeds in found.items():
    levels = dict.fromkeys(level for summary in seeds for level in section(summary, "by_level"))
    for level in itertools.islice(levels, _MOST_LEVELS):
      rates = [section(summary, "by_level", level) for summary in seeds]
      shares = [100 * e.mean if (e := _estimate(rates, key)) else 0 for key in _OUTCOMES]
      bars = map(Bar, _OUTCOMES, itertools.accumulate(shares, initial=0), shares)
      arms.setdefault(place, {}).setdefault(level, {})[when] = [bar for bar in bars if bar.share]
  return arms


def _numeric_keys(summaries: Iterable[Summary]) -> list[str]:
  return list(dict.fromkeys(k for s in summaries for k, x in s.items() if number(x) is not None))


def _estimate(seeds: Sequence[Summary], key: str) -> Estimate | None:
  known = [(x, summary) for summary in seeds if (x := number(summary.get(key))) is not None]
  if not known:
    return None
  values = [x for x, _ in known]
  low = high = mean = statistics.fmean(values)
  style = ".2e" if 0 < abs(mean) < 1e-3 else ".3f" if abs(mean) < 10 else ",.1f"
  spread, interval = "", section(known[0][1], "intervals").get(key)
  if isinstance(values[0], int) and len(set(values)) == 1:
    style = ",.0f"
  elif len(values) > 1:
    deviation = statistics.stdev(values)
    low, high, spread = mean - deviation, mean + deviation, f"± {deviation:{style}}"
  elif isinstance(interval, list) and [number(x) is not None for x in interval] == [True, True]:
    low, high = interval
    spread = f"[{low:{style}}, {high:{style}}]"
  return Estimate(mean, low, high, f"{mean:{style}}", spread)
