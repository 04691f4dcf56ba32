"""Finds the runs that a report is about, and reads a bounded amount of each."""

import collections
import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from rl_lm.checkpoints import bucket
from rl_lm.checkpoints.files import read_json
from rl_lm.config import flatten
from rl_lm.errors import UserError

T = TypeVar("T")
# An arm's name, its runs' folders by label, and the figures that a sweep found for them.
_FoundArm: TypeAlias = tuple[str, dict[str, Path], dict[str, Mapping[str, Any]]]

_MARKS = ("metrics.jsonl", "eval.json", "checkpoints/run.json")
# Of a longer log, the lines that are parsed: for all runs together, and the limits for one.
_LINES, _FEWEST_LINES, _MOST_LINES = 20_000, 200, 3000
_SPECTRA = 9
_REPLACED = {seam: f"{seam}.name" for seam in ("reward", "advantage", "objective", "optimizer")} | {
  seam: f"rollout.{seam}" for seam in ("source", "environment", "collector", "generator")
}
_LARGEST = 1e100  # Squares of anything larger might overflow.


class Series(NamedTuple):
  """Values of `y` along `x`, each of which stands for `weight` of those that were logged."""

  x: np.ndarray
  y: np.ndarray
  weight: np.ndarray | float = 1.0


@dataclasses.dataclass(frozen=True)
class RunLogs:
  """What one workdir holds. Any part may be empty.

  Attributes:
    config: By dotted key.
    results: As in `eval.json`. Until training ends, only the evaluation from before RL.
    saved: The files of `evaluations/`, by kind and then by number, in order.
    spectra: Singular values, by step and matrix.
  """

  label: str
  folder: Path
  config: Mapping[str, Any]
  results: Mapping[str, Any]
  metrics: Mapping[str, Series]
  warm_start: Mapping[str, Series]
  saved: Mapping[str, Mapping[int, Path]]
  spectra: Mapping[int, Mapping[str, np.ndarray]]

  @property
  def step(self) -> int:
    """The last RL step that was logged."""
    return int(max((series.x.max() for series in self.metrics.values()), default=0))


class Arm(NamedTuple):
  """One run, or the seeds of an arm of a sweep with the figures that it found for each."""

  name: str
  runs: Sequence[RunLogs]
  figures: Mapping[str, Mapping[str, Any]]


def read_arms(folders: Sequence[str | Path] | Mapping[str, str | Path]) -> list[Arm]:
  """Returns an arm for each run, and all the arms of each sweep."""
  if isinstance(folders, Mapping):
    named = {str(label): bucket.as_path(folder) for label, folder in folders.items()}
  else:
    named = _labelled([folders] if isinstance(folders, str | Path) else folders)
  found = [arm for pair in named.items() for arm in _find(*pair, prefixed=len(named) > 1)]
  count = sum(len(trials) for _, trials, _ in found)
  lines = int(np.clip(_LINES // max(count, 1), _FEWEST_LINES, _MOST_LINES))
  return [
    Arm(name, [_read_run(*trial, lines) for trial in trials.items()], figures)
    for name, trials, figures in found
  ]


def _labelled(folders: Iterable[str | Path]) -> dict[str, Path]:
  """Names each by as little of the end of its path as tells them all apart."""
  paths = {str(path): path for path in map(bucket.as_path, folders)}
  depth = 1
  while len(labels := {"/".join(p.parts[-depth:]): p for p in paths.values()}) < len(paths):
    depth += 1
  return labels


def _find(label: str, folder: Path, prefixed: bool) -> list[_FoundArm]:
  """Takes the folder for a run, or else for a sweep, or else for a folder of those."""
  if found := _run_or_sweep(label, folder, prefixed):
    return found
  inside = sorted(folder.glob("*"), key=_naturally) if folder.is_dir() else []
  for path in inside:
    found += _run_or_sweep(f"{label}/{path.name}" if prefixed else path.name, path, True)
  if not found:
    raise UserError(
      f"{folder} holds no run: it has no metrics.jsonl, eval.json or study.json, nor has any "
      "folder in it. Give the --workdir of a run or of a sweep, or name some with --runs=DIR,DIR."
    )
  return found


def _run_or_sweep(label: str, folder: Path, prefixed: bool) -> list[_FoundArm]:
  if not folder.is_dir():
    return []
  if _is_run(folder):
    return [((label := label or folder.name), {label: folder}, {})]
  study = _read(folder / "study.json")
  trials = {
    arm: {f"seed {seed}": folder / str(path) for seed, path in section(study["runs"], arm).items()}
    for arm in section(study, "runs")
  }
  # study.json is written at a sweep's end, so it lacks the arms and seeds of one that is under way.
  arm_in = {path.parent.name: arm for arm, seeds in trials.items() for path in seeds.values()}
  for path in sorted(filter(_is_run, folder.glob("*/seed_*")), key=_naturally):
    arm = arm_in.get(path.parent.name, path.parent.name)
    trials.setdefault(arm, {})[path.name.replace("_", " ")] = path
  found = []
  for (arm, seeds), short in zip(trials.items(), _shortened(list(trials)), strict=True):
    name, figures = f"{label}: {short}" if prefixed else short, section(study, "figures", arm)
    runs = {f"{name}, {seed}": path for seed, path in seeds.items()}
    found.append((name, runs, {seed: section(figures, seed) for seed in figures}))
  return found


def _shortened(arms: Sequence[str]) -> Sequence[str]:
  """Makes `a.name=x+a.rate=1`, as `--vary` names an arm, into `x, rate=1`, if that is clear."""
  parts = (re.split(r"\+(?=[\w.]+=)", arm) for arm in arms)
  sections = r"^(\w+\.)+(name=(?=.)|(?=\w+=))"
  short = [", ".join(re.sub(sections, "", part) for part in own) for own in parts]
  return short if len(set(short)) == len(arms) else arms


def _naturally(path: Path) -> list[Any]:
  """Puts penalty_2 before penalty_10, and 3e-05 before 0.0001."""
  parts = re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", "/".join(path.parts[-2:]))
  return [float(part) if place % 2 else part for place, part in enumerate(parts)]


def _is_run(folder: Path) -> bool:
  return any((folder / mark).exists() for mark in _MARKS)


def _read_run(label: str, folder: Path, lines: int) -> RunLogs:
  saved: dict[str, dict[int, Path]] = {}
  names = (re.fullmatch(r"(.+)-(\d+)\.json", p.name) for p in folder.glob("evaluations/*.json"))
  for name in sorted(filter(None, names), key=lambda name: int(name[2])):
    saved.setdefault(name[1], {})[int(name[2])] = folder / "evaluations" / name[0]
  results = _read_results(folder, saved)
  spectra = {
    step: {name: np.array(values, float) for name, values in _read(path).items() if values}
    for step, path in evenly(list(saved.get("spectra", {}).items()), _SPECTRA)
  }
  config = dict(flatten(_read(folder / "config.json"))) | _given_in_python(folder)
  metrics = (_read_metrics(folder / stage / "metrics.jsonl", lines) for stage in ("", "supervised"))
  return RunLogs(label, folder, config, results, next(metrics), next(metrics), saved, spectra)


def _given_in_python(folder: Path) -> dict[str, str]:
  """Describes the seams that took the place of config keys, under those keys."""
  inputs = section(_read(folder / "checkpoints" / "run.json"), "inputs")
  given = {key: inputs.get(f"the argument {seam}") for seam, key in _REPLACED.items()}
  return {key: f"{seam} (in Python)" for key, seam in given.items() if seam}


def _read_results(folder: Path, saved: Mapping[str, Mapping[int, Path]]) -> Mapping[str, Any]:
  """`--mode=eval` replaces training's results. They are restored, and its sets added to theirs."""
  latest = _read(folder / "eval.json")
  if "before" in latest or 0 not in saved.get("test", {}):
    return latest
  earlier = map(_read, reversed(list(saved.get("replaced-eval", {}).values())))
  results = next((found for found in earlier if "before" in found), None) or {
    "before": _read(saved["test"][0]).get("summary")
  }
  if "eval" not in saved:
    return results
  own = section(results, "before", "sets")
  added = {
    f"{name}, by --mode=eval" if name in own else name: summary
    for name, summary in section(latest, "after", "sets").items()
  }
  return results | {"after": {"sets": {**section(results, "after", "sets"), **added}}}


def _read(path: Path) -> dict[str, Any]:
  return read_json(path) if path.exists() else {}


def _read_metrics(path: Path, most: int) -> dict[str, Series]:
  """Lines are thinned by their count of keys, so the rare ones, as with a validation, all stay."""
  kinds = collections.defaultdict(list)
  columns: dict[str, list[float]] = collections.defaultdict(list)
  for line in path.read_bytes().split(b"\n") if path.exists() else ():
    kinds[line.count(b":")].append(line)
  for lines in kinds.values():
    weight = max(1, len(lines) / most)
    for record in records(evenly(lines, most)):
      if (step := number(record.pop("step", None))) is not None:
        for name, value in record.items():
          if type(value) in (int, float) and abs(value) < _LARGEST:
            columns[name] += step, value, weight
  return {name: Series(*np.reshape(np.array(x, float), (-1, 3)).T) for name, x in columns.items()}


def records(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
  """Yields the lines that hold a JSON object. A live or killed run may end on half of one."""
  for line in lines:
    try:
      if isinstance(record := json.loads(line), dict):
        yield record
    except ValueError:
      continue


def evenly(items: Sequence[T], most: int) -> Sequence[T]:
  """Returns at most that many, with the first and the last."""
  if len(items) <= most:
    return items
  return [items[i] for i in np.linspace(0, len(items) - 1, most).round().astype(int)]


def section(value: Any, *keys: str) -> Mapping[str, Any]:
  """Returns a nested object, or an empty one. A recipe may have written a file in its own way."""
  for key in keys:
    value = value.get(key) if isinstance(value, Mapping) else None
  return value if isinstance(value, Mapping) else {}


def number(value: Any) -> float | None:
  """Returns a number that can be drawn, or None."""
  return value if isinstance(value, int | float) and abs(value) < _LARGEST else None
