"""Lays out line charts. Within a plot, both coordinates run from 0 to 1000."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rl_lm.evaluation.report.runs import Series

_MOST_DOTS = 20
_LOG_FROM = 1000  # Values whose range is more than this factor get a log scale.


class Axis(NamedTuple):
  """A range of values, or of their logarithms to base 10."""

  low: float
  high: float
  log: bool = False

  @classmethod
  def around(cls, values: np.ndarray, log: bool = False, margin: float = 0.05) -> "Axis":
    """Returns one that holds the values, and has a length even if they are equal."""
    low, high = (math.log10(x) if log else float(x) for x in (values.min(), values.max()))
    if log:
      room = max((high - low) * margin, (1 - (high - low)) / 2)
    elif high - low <= 1e-4 * abs(high) + 1e-100:
      room = abs(high) / 2 if abs(high) > 1e-100 else 1
    else:
      room = (high - low) * margin
    return cls(low - room, high + room, log)

  def place(self, values: np.ndarray | float) -> np.ndarray:
    """Returns where the values lie, from 0 to 1."""
    values = np.log10(np.maximum(values, 10**self.low)) if self.log else np.asarray(values)
    return ((values - self.low) / (self.high - self.low)).clip(0, 1)

  def ticks(self, whole: bool = False) -> list[tuple[float, str]]:
    """Returns the places and labels of a few round values."""
    rough = (self.high - self.low) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= rough)
    step = max(step, 1) if whole or self.log else step
    marks = step * np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1.0)
    if self.log:
      marks = 10**marks
      if self.high - self.low < 2:
        marks = np.outer(10.0 ** np.arange(self.low // 1, self.high), (1, 2, 5)).ravel()
        marks = marks[(self.low <= np.log10(marks)) & (np.log10(marks) <= self.high)]
    return [(float(self.place(mark)), _label(mark)) for mark in marks]


class Line(NamedTuple):
  """An arm's mean as SVG points, with the outline of its band and the path of its dots."""

  arm: int
  style: str
  points: str
  band: str
  dots: str


class Chart(NamedTuple):
  """What the template draws."""

  title: str
  along: str
  x: Axis
  y: Axis
  lines: Sequence[Line]


def line_chart(
  title: str,
  arms: Sequence[Sequence[Series]],
  points: int,
  *,
  along: str = "step",
  dashed: Sequence[Sequence[Series]] = (),
  log: bool = False,
  trend: int = 0,
) -> Chart | None:
  """Draws each arm's mean over its seeds, in a band of one standard deviation.

  Args:
    title: Of the chart.
    arms: For each arm, a series for each seed that has one.
    points: Neighbours are averaged, so that a line has at most this many.
    along: What the horizontal axis counts.
    dashed: Like `arms`, for a second line of each.
    log: Whether to prefer a log scale, on which zeros lie at the bottom.
    trend: If a line has over twice this many points, it is pale, under another with this many.
  """
  if not (xs := [series.x for seeds in (*arms, *dashed) for series in seeds]):
    return None
  along_all = np.concatenate(xs)
  layers = [("dashed", dashed, points), ("", arms, points)]
  if trend and max(map(len, xs)) > 2 * trend:
    layers[1:] = [("pale", arms, points), ("trend", arms, trend)]
  curves = [
    (arm, style, _pooled(seeds, along_all.min(), np.ceil((np.ptp(along_all) + 1) / most)))
    for style, given, most in layers
    for arm, seeds in enumerate(given)
    if seeds
  ]
  means, spreads = (np.concatenate([pool[i] for *_, pool in curves]) for i in (1, 2))
  positive, wide = means[means > 0], 0 < means.min() < means.max() / _LOG_FROM
  x = Axis.around(along_all, margin=0.0)
  if len(positive) and (log or wide):
    y = Axis.around(np.r_[positive, (means + spreads).max()], log=True)
  else:
    y = Axis.around(np.r_[means - spreads, means + spreads])

  def placed(at: np.ndarray, values: np.ndarray) -> list[str]:
    pairs = (1000 * np.c_[x.place(at), 1 - y.place(values)]).round().astype(int).tolist()
    return [f"{right},{down}" for right, down in pairs]

  lines = []
  for arm, style, (at, mean, spread) in curves:
    middle, band = placed(at, mean), []
    if spread.any():
      band = placed(np.r_[at, at[::-1]], np.r_[mean + spread, (mean - spread)[::-1]])
    few = not style and len(at) <= min(_MOST_DOTS, points // 3)
    dots = "".join(f"M{point}h0" for point in middle) if few else ""
    lines.append(Line(arm, style, " ".join(middle), " ".join(band), dots))
  return Chart(title, along, x, y, lines)


def _pooled(seeds: Sequence[Series], first: float, width: float) -> tuple[np.ndarray, ...]:
  """Returns the place of each bin, and the mean and deviation of the seeds that reach it."""
  size = int(max(series.x.max() - first for series in seeds) // width) + 1
  sums = np.zeros((3, len(seeds), size))
  for seed, (x, y, weight) in enumerate(seeds):
    bins = ((x - first) // width).astype(int)
    sums[:, seed] = [np.bincount(bins, weight * z, size) for z in (np.ones_like(x), x, y)]
  sums = sums[..., sums[0].any(axis=0)]
  present = sums[0] > 0
  x, y = sums[1:] / np.where(present, sums[0], 1)
  count = present.sum(axis=0)
  mean = y.sum(axis=0) / count
  squares = np.sum(present * (y - mean) ** 2, axis=0)
  return x.sum(axis=0) / count, mean, np.sqrt(squares / np.maximum(count - 1, 1))


def _label(value: float) -> str:
  if 1e4 <= abs(value) < 1e6:
    return f"{value / 1000:.6g}k"
  text = f"{value:.4e}" if 0 < abs(value) < 0.999e-3 else f"{value + 0.0:.6g}"
  return re.sub(r"(?:\.0+|(\.\d*?)0*)?e\+?(-?)0*", r"\1e\2", text).replace("-", "\N{MINUS SIGN}")
