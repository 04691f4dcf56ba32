"""Accuracy against queries used, for cascades and votes: the figures, their table and plot."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rl_lm.evaluation import plots
from rl_lm.evaluation.frontier import Mean
from rl_lm.evaluation.studies import markdown_table

if TYPE_CHECKING:
  from matplotlib.axes import Axes
  from matplotlib.figure import Figure

_RATES = ("correct", "wrong", "abstain")
_STYLES = {"cascade": "o-", "self_cascade": ".-", "vote": ".:"}


@dataclasses.dataclass(frozen=True)
class Curve:
  """One method's results on one set, as its budget of queries grows.

  Attributes:
    method: `cascade`, `self_cascade` or `vote`.
    models: The labels of those that it asks, in order.
    points: By the most queries allowed: a summary as in `eval.json`, with the mean `queries` used.
  """

  method: str
  models: Sequence[str]
  points: Mapping[int, Mapping[str, Any]]

  def model_at(self, budget: int) -> str:
    """Returns the label of the last model that this budget reaches."""
    return self.models[min(budget, len(self.models)) - 1]


@dataclasses.dataclass(frozen=True)
class Comparison:
  """The curves on each set of `data.eval`."""

  sets: Mapping[str, Sequence[Curve]]

  def table(self) -> str:
    """Returns the contents of `cascade.md`."""
    header = ["method", "model", "budget", "queries", *_RATES, "conditional accuracy"]
    sections = []
    for name, curves in self.sets.items():
      rows = [
        [
          curve.method,
          ("then " if len(curve.models) > 1 and budget > 1 else "") + curve.model_at(budget),
          budget,
          f"{point['queries']:.2f}",
          *(Mean(point[rate], None) for rate in (*_RATES, "conditional_accuracy")),
        ]
        for curve in curves
        for budget, point in curve.points.items()
      ]
      prompts = curves[0].points[1]["examples"]
      sections.append(
        f"## {name}\n\n{prompts} prompts. Queries are the mean number used on a prompt."
        f"\n\n{markdown_table(header, rows)}"
      )
    return "\n\n".join(sections)

  def plot(self) -> "Figure":
    """Returns the picture in `cascade.png`."""
    whole, panels = plots.figure(len(_RATES), len(self.sets))
    for row, (name, curves) in enumerate(self.sets.items()):
      for panel, rate in zip(panels[len(_RATES) * row :], _RATES, strict=False):
        _draw(panel, curves, rate)
        panel.set(title=f"{plots.plain(name)}: {rate}", xlabel="queries used on a prompt")
    curves, lines = next(iter(self.sets.values())), panels[0].lines
    labels = [c.method + f": {plots.plain(c.models[0])}" * (c.method != "cascade") for c in curves]
    whole.legend(lines, labels, loc="outside right center", fontsize="small", frameon=False)
    return whole


def _draw(panel: "Axes", curves: Sequence[Curve], rate: str) -> None:
  alone = list(dict.fromkeys(curve.models[0] for curve in curves if curve.method != "cascade"))
  for curve in curves:
    x, y = zip(*((point["queries"], point[rate]) for point in curve.points.values()), strict=True)
    color = "black" if curve.method == "cascade" else f"C{alone.index(curve.models[0])}"
    panel.plot(x, y, _STYLES[curve.method], color=color)
  panel.set_xscale("log", base=2)
  panel.xaxis.set_major_formatter("{x:g}")
