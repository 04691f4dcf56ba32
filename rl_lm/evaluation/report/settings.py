"""What the report says of the runs' configs: what they share, and where they differ."""

import json
from collections.abc import Iterable, Iterator, Sequence

from rl_lm.config import default_config, flatten
from rl_lm.evaluation.report.results import Table
from rl_lm.evaluation.report.runs import Arm, RunLogs, number

_FACTS = {
  "model.name": "model",
  "data.train": "data",
  "reward.name": "reward",
  "optimizer.name": "optimizer",
  "trust_region.criterion": "mask",
}
_SHAPE_THE_SCORE = ("data.eval", "reward.error_penalty", "reward.checker", "eval.temperature")
_MOST_NAMED = 5
_DEFAULTS = dict(flatten(default_config()))


def facts(arms: Sequence[Arm]) -> dict[str, str]:
  """Returns the few things that say what the page is about."""
  runs, common = _runs(arms), {key: value for _, (key, value) in shared(arms).rows}
  found = {"arms": str(len(arms))} if 1 < len(arms) < len(runs) else {}
  found |= {"runs": str(len(runs))} if len(runs) > 1 else {}
  found |= {name: common[key] for key, name in _FACTS.items() if common.get(key, '""') != '""'}
  if steps := sorted({run.step for run in runs} - {0}):
    found["steps"] = f"{steps[0]:,}" + (f" to {steps[-1]:,}" if len(steps) > 1 else "")
  return found


def cautions(arms: Sequence[Arm]) -> Iterator[str]:
  """Yields what might mislead a reader."""
  unfinished = [
    f"{run.label} (step {run.step:,} of {steps:,})"
    for run in _runs(arms)
    if run.step < (steps := number(run.config.get("rl.steps")) or 0)
  ]
  if unfinished:
    more = f"; and {extra} more" if (extra := len(unfinished) - _MOST_NAMED) > 0 else ""
    yield f"Not finished: {'; '.join(unfinished[:_MOST_NAMED])}{more}."
  values = _values(_runs(arms))
  if keys := [key for key in _SHAPE_THE_SCORE if len({*values.get(key, ())} - {'""'}) > 1]:
    yield f"The runs differ in {' and '.join(keys)}, so their scores do not measure the same thing."


def differences(arms: Sequence[Arm]) -> Table | None:
  """Returns each arm's values of the keys that are not the same in all runs."""
  keys = [key for key, values in _values(_runs(arms)).items() if len(values) > 1]
  rows = [
    (place, [arm.name, *(", ".join(own.get(key, ())) for key in keys)])
    for place, arm in enumerate(arms)
    if (own := _values(arm.runs))
  ]
  if len(keys) > max(len(rows), 6):
    names, *columns = zip(*(cells for _, cells in rows), strict=True)
    return Table(["", *names], [(None, [k, *c]) for k, c in zip(keys, columns, strict=True)])
  return Table(["", *keys], rows) if keys else None


def shared(arms: Sequence[Arm]) -> Table:
  """Returns the other keys."""
  rows = [(None, [key, *values]) for key, values in _values(_runs(arms)).items() if len(values) < 2]
  return Table(["key", "value"], rows)


def _runs(arms: Sequence[Arm]) -> list[RunLogs]:
  return [run for arm in arms for run in arm.runs]


def _values(runs: Iterable[RunLogs]) -> dict[str, list[str]]:
  """Returns the distinct values of each key. A key that is newer than a run was at its default."""
  configs = [run.config for run in runs if run.config]
  return {
    key: list(dict.fromkeys(_shown(c.get(key, _DEFAULTS.get(key))) for c in configs))
    for key in dict.fromkeys(key for config in configs for key in config)
  }


def _shown(value: object) -> str:
  return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)
