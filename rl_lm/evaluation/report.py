"""Writes a workdir's results as one HTML page that needs no scripts and no network."""

import collections
import html
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl_lm.checkpoints import bucket
from rl_lm.checkpoints.files import read_json, write_bytes
from rl_lm.checkpoints.sharing import by_first
from rl_lm.errors import UserError

_SAMPLES = 36
_POINTS = 300
_SAMPLE_COLUMNS = ("step", "example", "prompt", "completion", "reward", "parts", "outcome", "error")
_HEAD = '<!doctype html><meta charset="utf-8"><meta name="generator" content="rl_lm">'
_STYLE = """
body {font: 14px system-ui, sans-serif; margin: 2em auto; max-width: 80em; padding: 0 1em}
table {border-collapse: collapse; margin-bottom: 1em}
td, th {border-bottom: 1px solid #ccc; padding: .3em .8em; text-align: left; vertical-align: top}
td {white-space: pre-wrap; overflow-wrap: break-word; max-width: 32em}
figure {display: inline-block; margin: .6em} svg {font-size: 10px}
polyline {fill: none; stroke: #1a66b3; stroke-width: 1.5; stroke-linecap: round}
"""


@by_first
def write_report(workdir: str | Path, runs: Sequence[str | Path] | Mapping[str, Any] = ()) -> Path:
  """Writes `report.html` from whichever of the run's logs exist, and returns its path."""
  workdir = bucket.as_path(workdir)
  if not runs and not workdir.is_dir():
    raise UserError(f"{workdir} is not a folder. Give the --workdir of a run.")
  title = _text(workdir.name if bucket.holds(workdir) else workdir.resolve().name)
  path = workdir / "report.html"
  if path.exists() and not path.read_bytes().startswith(_HEAD.encode()):
    raise UserError(f"The report would overwrite {path}, which is not rl_lm's. Move it.")
  page = [f"{_HEAD}<title>{title}</title>"]
  page += [f"<style>{_STYLE}</style><h1>{title}</h1>"]
  named = runs if isinstance(runs, Mapping) else {str(run): run for run in runs}
  for label, folder in (named or {"": workdir}).items():
    page += [f"<h1>{_text(label)}</h1>", *_sections(bucket.as_path(folder))]
  write_bytes(path, "\n".join(page).encode(errors="replace"))
  return path


def _sections(workdir: Path) -> list[str]:
  page: list[str] = []
  if (workdir / "eval.json").exists():
    page += _evaluation(read_json(workdir / "eval.json"))
  if curves := list(_curves(_records(workdir / "metrics.jsonl"))):
    page += ["<h2>Training, by step</h2>", *curves]
  if samples := list(_records(workdir / "samples.jsonl", last=_SAMPLES)):
    rows = ([sample.get(column) for column in _SAMPLE_COLUMNS] for sample in samples)
    page += ["<h2>Latest samples</h2>", _table(_SAMPLE_COLUMNS, rows)]
  return page


def _records(path: Path, last: int | None = None) -> Iterator[dict[str, Any]]:
  if not path.exists():
    return
  with path.open("rb") as raw:
    file = io.BufferedReader(raw, 2**20)  # A bucket's own files are slow to read by line.
    for line in collections.deque(file, last) if last else file:
      try:
        yield json.loads(line)
      except ValueError:
        continue  # A live or killed run may end on half a line.


def _text(value: Any) -> str:
  if isinstance(value, Mapping):
    return "\n".join(f"{_text(key)}: {_text(item)}" for key, item in value.items())
  if isinstance(value, float):
    return f"{value:.4g}"
  return "" if value is None else html.escape(str(value))


def _table(header: Iterable[Any], rows: Iterable[Iterable[Any]]) -> str:
  lines = ["".join(f"<th>{_text(cell)}</th>" for cell in header)]
  lines += ["".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows]
  return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _with_interval(value: float | None, interval: Sequence[float] | None) -> Any:
  return f"{value:.3f} [{interval[0]:.3f}, {interval[1]:.3f}]" if interval else value


def _evaluation(results: Mapping[str, Any]) -> Iterator[str]:
  yield "<h2>Evaluation, with 95% intervals</h2>"
  if (gain := results.get("gain")) and gain.get("interval"):
    yield f"<p>Gain in score: {_with_interval(gain['score'], gain['interval'])}</p>"
  sets: dict[str, dict[str, Any]] = collections.defaultdict(dict)
  for when in ("before", "after"):
    if summary := results.get(when):
      for name, own in (summary.get("sets") or {"test": summary}).items():
        sets[name][when] = own
  for name, summaries in sets.items():
    yield f"<h3>{_text(name)}</h3>"
    both = summaries.values()
    keys = dict.fromkeys(k for s in both for k, v in s.items() if not isinstance(v, dict | list))
    rows = [
      [key, *(_with_interval(s.get(key), s.get("intervals", {}).get(key)) for s in both)]
      for key in keys
    ]
    yield _table(["", *summaries], rows)
    columns = ("examples", "correct", "wrong", "abstain", "score")
    if rows := [
      [when, level, *(rates.get(column) for column in columns)]
      for when, summary in summaries.items()
      for level, rates in summary.get("by_level", {}).items()
    ]:
      yield _table(["", "level", *columns], rows)


def _curves(records: Iterable[Mapping[str, Any]]) -> Iterator[str]:
  series = collections.defaultdict(list)
  for record in records:
    for key, value in record.items():
      if key != "step" and isinstance(value, int | float) and math.isfinite(value):
        series[key].append((record["step"], value))
  for key in sorted(series, key=lambda key: key != "reward"):
    chunks = np.array_split(np.array(series[key], float), min(len(series[key]), _POINTS))
    points = np.array([chunk.mean(axis=0) for chunk in chunks])
    low, high = points.min(axis=0), points.max(axis=0)
    unit = np.divide(points - low, high - low, out=np.full_like(points, 0.5), where=high > low)
    # The first point is doubled so that a lone one still shows, as a dot.
    line = " ".join(f"{55 + 230 * x:.1f},{110 - 100 * y:.1f}" for x, y in [unit[0], *unit])
    yield (
      f'<figure><figcaption>{_text(key)}</figcaption><svg width="290" height="130">'
      f'<path d="M55 10V110H285" fill="none" stroke="#bbb"/><polyline points="{line}"/>'
      f'<text x="55" y="125">{series[key][0][0]:.0f}</text><g text-anchor="end">'
      f'<text x="285" y="125">{series[key][-1][0]:.0f}</text><text x="50" y="14">{high[1]:.4g}'
      f'</text><text x="50" y="112">{low[1]:.4g}</text></g></svg></figure>'
    )
