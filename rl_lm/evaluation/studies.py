"""The results of arms by seeds: their means and spreads, as a table and as a plot."""

import dataclasses
import json
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from rl_lm.checkpoints import files, sharing
from rl_lm.config import flatten
from rl_lm.errors import choose
from rl_lm.evaluation import plots
from rl_lm.evaluation.verdicts import Verdict, judge

if TYPE_CHECKING:
  from matplotlib.axes import Axes
  from matplotlib.figure import Figure

Figures: TypeAlias = Mapping[str, float | None]
_MOST_PANELS = 8


@dataclasses.dataclass(frozen=True)
class Study:
  """What a sweep found.

  Attributes:
    figures: Each trial's named numbers, by arm and seed. None stands for one that it lacks.
    folders: Each trial's workdir, likewise.
  """

  figures: Mapping[str, Mapping[int, Figures]]
  folders: Mapping[str, Mapping[int, Path]]

  @property
  def names(self) -> list[str]:
    """Those of the figures that any trial has."""
    trials = (trial for arm in self.figures.values() for trial in arm.values())
    return list(dict.fromkeys(name for trial in trials for name in trial))

  def values(self, arm: str, name: str) -> list[float]:
    """Returns a figure of each seed that has it."""
    choose("figure", name, dict.fromkeys(self.names))
    found = (trial.get(name) for trial in choose("arm", arm, self.figures).values())
    return [value for value in found if value is not None]

  def mean(self, arm: str, name: str) -> float:
    """Returns the mean over seeds, or NaN if none has the figure."""
    return statistics.fmean(self.values(arm, name) or [math.nan])

  def spread(self, arm: str, name: str) -> float:
    """Returns the sample standard deviation over seeds, or NaN if there are fewer than two."""
    return statistics.stdev(values) if len(values := self.values(arm, name)) > 1 else math.nan

  def best(self, name: str, arms: Iterable[str] | None = None) -> str:
    """Returns the arm with the highest mean, of all or of `arms`."""
    return max(arms or self.figures, key=lambda a: np.nan_to_num(self.mean(a, name), nan=-np.inf))

  def curve(self, arm: str, metric: str = "reward") -> tuple[list[int], np.ndarray]:
    """Returns the steps at which all seeds logged `metric`, and its values, [seeds, steps]."""
    runs = [read_metric(folder, metric) for folder in choose("arm", arm, self.folders).values()]
    steps = sorted(set.intersection(*map(set, runs)))
    return steps, np.array([[run[step] for step in steps] for run in runs])

  def table(self, names: Sequence[str] | None = None) -> str:
    """Returns Markdown with a row for each arm, of means and standard deviations."""
    names = names or self.names
    rows = ([arm, *(self._cell(arm, name) for name in names)] for arm in self.figures)
    return markdown_table(["", *names], rows)

  def verdict(self, name: str = "") -> Verdict | None:
    """Compares the arm that leads in a figure, by default the main one, with the others."""
    if name:
      choose("figure", name, dict.fromkeys(self.names))
    paths = (folder / "config.json" for arm in self.folders.values() for folder in arm.values())
    configs = [dict(flatten(files.read_json(path))) for path in paths if files.exists(path)]
    return judge(self.figures, name, configs)

  def summary(self) -> str:
    """Returns Markdown of the table and, if there is one, the verdict."""
    if not (verdict := self.verdict()):
      return self.table()
    rows = ([lead.arm, lead] for lead in verdict.leads)
    leads = markdown_table(["Lead over", "Paired by seed, with its 95% interval"], rows)
    return "\n\n".join([self.table(), _escaped(verdict), *[leads] * bool(verdict.leads)])

  def plot(self, names: Sequence[str] | None = None) -> "Figure":
    """Draws each seed's figures with their mean and deviation, then the training rewards."""
    names = names or self.names[:_MOST_PANELS]
    curves = [self.curve(arm) for arm in self.figures]
    count = max(len(names) + any(steps for steps, _ in curves), 1)
    rows = math.ceil(count / 3)
    whole, panels = plots.figure(math.ceil(count / rows), rows)
    whole.set_figheight(rows * max(3, 0.25 * len(self.figures)))
    for panel, name in zip(panels, names, strict=False):
      self._draw_figure(panel, name)
    for number, (steps, values) in enumerate(curves):
      if steps:
        draw_band(panels[len(names)], steps, values, color=f"C{number}")
        panels[len(names)].set(title="reward in training", xlabel="step")
    for panel in panels[count:]:
      panel.remove()
    return whole

  @sharing.by_first
  def save(self, folder: Path) -> None:
    """Writes `study.json`, `study.md` and `study.png` in the folder that holds the trials."""
    runs = {
      arm: {seed: f"{path.parent.name}/{path.name}" for seed, path in trials.items()}
      for arm, trials in self.folders.items()
    }
    files.write_json(folder / "study.json", {"runs": runs, "figures": self.figures})
    files.write_bytes(folder / "study.md", f"{self.summary()}\n".encode())
    plots.save(self.plot(), folder / "study.png")

  def _cell(self, arm: str, name: str) -> str:
    if not (values := self.values(arm, name)):
      return "-"
    mean, spread, seeds = self.mean(arm, name), self.spread(arm, name), len(self.figures[arm])
    size = abs(mean)
    style = ".2e" if 0 < size < 1e-3 else ".3f" if size < 10 else ".1f"
    cell = f"{mean:{style}}" + ("" if math.isnan(spread) else f" ± {spread:{style}}")
    return cell + (f" ({len(values)} of {seeds} seeds)" if len(values) < seeds else "")

  def _draw_figure(self, panel: "Axes", name: str) -> None:
    for number, arm in enumerate(self.figures):
      values, color = self.values(arm, name), f"C{number}"
      panel.plot(values, [number] * len(values), ".", color=color, alpha=0.4)
      spread = np.nan_to_num(self.spread(arm, name))
      panel.errorbar(self.mean(arm, name), number, xerr=spread, fmt="D", color=color, capsize=3)
    panel.set_yticks(range(len(self.figures)), map(plots.plain, self.figures))
    panel.set(title=plots.plain(name), ylim=(len(self.figures) - 0.5, -0.5))
    panel.locator_params(axis="x", nbins=4)
    panel.tick_params(labelleft=panel.get_subplotspec().is_first_col())  # type: ignore[union-attr]


def draw_band(panel: "Axes", x: Sequence[float], values: np.ndarray, **style: str) -> None:
  """Draws the mean of `values` [seeds, points], in a band of one standard deviation."""
  mean = values.mean(axis=0)
  (line,) = panel.plot(x, mean, **style)  # type: ignore[arg-type]
  if len(values) > 1:
    spread = values.std(axis=0, ddof=1)
    panel.fill_between(x, mean - spread, mean + spread, color=line.get_color(), alpha=0.15, lw=0)


@sharing.by_first
def read_metric(workdir: Path, metric: str) -> dict[int, float]:
  """Returns a finished run's logged values, by step."""
  path = workdir / "metrics.jsonl"
  lines = map(json.loads, path.read_bytes().splitlines() if path.exists() else ())
  return {line["step"]: line[metric] for line in lines if line.get(metric) is not None}


def markdown_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
  """Returns a table whose columns line up, and whose cells stay text when it is rendered."""
  lines = [[_escaped(cell) for cell in row] for row in (header, *rows)]
  widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
  lines.insert(1, ["-" * width for width in widths])
  return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _escaped(cell: object) -> str:
  text = "".join(letter if letter.isprintable() else " " for letter in str(cell))
  # An underscore inside a word is no emphasis.
  return re.sub(r"[\\|`*<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
