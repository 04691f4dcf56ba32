"""The abstention frontier (arXiv 2511.11500): a family of models, each scored at every penalty."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from rl_lm.evaluation import plots
from rl_lm.evaluation.studies import markdown_table

if TYPE_CHECKING:
  from matplotlib.axes import Axes

# One set's summary, as in `eval.json`, for each seed.
Summaries: TypeAlias = Sequence[Mapping[str, Any]]

_OUTCOMES = {"correct": "#2e7d32", "abstain": "#bdbdbd", "wrong": "#c62828"}
_RATES = ("correct", "wrong", "abstain", "malformed", "conditional_accuracy")
_BY_LEVEL = {"abstain": "abstains", "correct": "correct"}


class Mean(NamedTuple):
  """A figure over seeds. It is None if no seed has it, and its spread if fewer than two do."""

  value: float | None
  spread: float | None

  @classmethod
  def of(cls, values: Sequence[float | None]) -> "Mean":
    """Returns the mean and the sample standard deviation."""
    known = [value for value in values if value is not None]
    return cls(
      statistics.fmean(known) if known else None,
      statistics.stdev(known) if len(known) > 1 else None,
    )

  def __str__(self) -> str:
    if self.value is None:
      return "-"
    return f"{self.value:z.3f}" + ("" if self.spread is None else f" ± {self.spread:.3f}")


@dataclasses.dataclass(frozen=True)
class Member:
  """One model of the family, over its seeds."""

  summaries: Summaries

  def rate(self, name: str) -> Mean:
    """Returns a figure of `eval.json`, such as `wrong` or `conditional_accuracy`."""
    return Mean.of([summary[name] for summary in self.summaries])

  def score(self, penalty: float) -> Mean:
    """Returns correct - penalty * wrong."""
    return Mean.of([s["correct"] - penalty * s["wrong"] for s in self.summaries])

  def by_level(self, name: str) -> dict[str, Mean]:
    """Returns `correct`, `wrong` or `abstain` at each level of difficulty that the data has."""
    levels = self.summaries[0].get("by_level", {})
    return {k: Mean.of([s["by_level"][k][name] for s in self.summaries]) for k in levels}


@dataclasses.dataclass(frozen=True)
class Frontier:
  """A family's results on one set.

  Attributes:
    trained: By the penalty of training, from the lowest.
    before: The same runs before RL. They differ only if the prompt states the penalty.
  """

  trained: Mapping[float, Member]
  before: Mapping[float, Member]

  @property
  def levels(self) -> list[str]:
    """The levels of difficulty, if the data has any."""
    return list(next(iter(self.trained.values())).by_level("abstain"))

  def best(self, penalty: float) -> list[float]:
    """Returns the training penalties of the models that score highest at this one."""
    scores = {own: member.score(penalty).value or 0.0 for own, member in self.trained.items()}
    return [own for own, score in scores.items() if score >= max(scores.values()) - 1e-9]

  def tables(self) -> str:
    """Returns Markdown: training by evaluation penalty, the rates, and those by level."""
    rows: list[tuple[str, float | None, Member]] = [
      *((label, None, member) for label, member in self._starts().items()),
      *((f"{own:g}", own, member) for own, member in self.trained.items()),
    ]
    scores = markdown_table(
      ["trained at", *(f"score at {penalty:g}" for penalty in self.trained)],
      (
        [label, *(f"{member.score(p)}{' (best)' * (own in self.best(p))}" for p in self.trained)]
        for label, own, member in rows
      ),
    )
    rates = markdown_table(
      ["trained at", *(name.replace("_", " ") for name in _RATES)],
      ([label, *(str(member.rate(name)) for name in _RATES)] for label, _, member in rows),
    )
    by_level = [
      markdown_table(
        ["trained at", *(f"{words} on {level}" for level in self.levels)],
        ([label, *map(str, member.by_level(name).values())] for label, _, member in rows),
      )
      for name, words in _BY_LEVEL.items()
      if self.levels
    ]
    return "\n\n".join([scores, rates, *by_level])

  def draw(self, panels: Sequence["Axes"], title: str) -> None:
    """Fills two panels, with the frontier and the outcomes, and two more if there are levels."""
    from matplotlib import colormaps

    colors = colormaps["viridis"](np.linspace(0, 0.85, len(self.trained)))
    self._draw_frontier(panels[0], colors)
    panels[0].set(title=f"{plots.plain(title)}: the frontier", xlabel="wrong", ylabel="correct")
    self._draw_outcomes(panels[1])
    for panel, name in zip(panels[2:], _BY_LEVEL if self.levels else (), strict=False):
      self._draw_levels(panel, name, colors)

  def _starts(self) -> dict[str, Member]:
    rates = {(m.rate("correct"), m.rate("wrong")) for m in self.before.values()}
    if len(rates) == 1:
      return {"before RL": next(iter(self.before.values()))}
    return {f"{own:g}, before RL": member for own, member in self.before.items()}

  def _draw_frontier(self, panel: "Axes", colors: np.ndarray) -> None:
    # Shape [members, x or y, mean or spread].
    points = np.array([[m.rate("wrong"), m.rate("correct")] for m in self.trained.values()], float)
    panel.plot(*points[:, :, 0].T, color="grey", lw=1)
    for own, (x, y), color in zip(self.trained, np.nan_to_num(points), colors, strict=True):
      panel.errorbar(x[0], y[0], y[1], x[1], "o", color=color, label=f"λ = {own:g}")
    starts = [(m.rate("wrong").value, m.rate("correct").value) for m in self.before.values()]
    panel.plot(*np.array(starts).T, "x", color="black", label="before RL")
    panel.locator_params(axis="x", nbins=5)
    # Matplotlib's own choice of place overlooks error bars.
    panel.legend(fontsize="small", ncols=2, frameon=False, loc="lower right")

  def _draw_outcomes(self, panel: "Axes") -> None:
    labels, floor = [f"{own:g}" for own in self.trained], np.zeros(len(self.trained))
    for name, color in _OUTCOMES.items():
      heights = np.array([member.rate(name).value for member in self.trained.values()])
      panel.bar(labels, heights, bottom=floor, color=color, label=name)
      floor = floor + heights
    panel.grid(False)
    panel.set(xlabel="penalty λ in training", ylim=(0, 1))
    panel.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)

  def _draw_levels(self, panel: "Axes", name: str, colors: np.ndarray) -> None:
    levels = self.levels
    for member in self._starts().values():
      panel.plot(np.array([*member.by_level(name).values()], float)[:, 0], "x:", color="black")
    for member, color in zip(self.trained.values(), colors, strict=True):
      means, spreads = np.array([*member.by_level(name).values()], float).T
      panel.errorbar(range(len(levels)), means, np.nan_to_num(spreads), fmt="o-", color=color)
    shown = list(enumerate(levels))[:: -(-len(levels) // 12)]
    labels = [plots.plain(level[:20]) for _, level in shown]
    slant = 30 if sum(map(len, labels)) > 40 else 0
    panel.set_xticks([place for place, _ in shown], labels, rotation=slant)
    panel.set(title=f"{_BY_LEVEL[name]}, by difficulty", xlabel="level", ylim=(-0.03, 1.03))
