"""Scores the policy on named sets of examples, and keeps the results in the workdir."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints import files, sharing
from rl_lm.errors import UserError
from rl_lm.evaluation.statistics import paired_gain, summarize
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seams import Collector, Figures, Handle
from rl_lm.rollout.wrappers import collector_metrics
from rl_lm.training.failures import describe_failures
from rl_lm.training.metrics import sample_record
from rl_lm.types import Episode, Example, Group, Outcome, Score


@dataclasses.dataclass(frozen=True)
class Evaluator:
  """Evaluates on several sets, each with the collector that samples and grades it.

  Attributes:
    wrappers: Go round each collector, the first innermost.
    figures: Each adds numbers to every set's summary.
  """

  sets: Mapping[str, tuple[Sequence[Example], GroupCollector]]
  config: ConfigDict
  wrappers: Sequence[Callable[[Any], Collector]] = ()
  figures: Sequence[Figures] = ()

  def evaluate(self, run: Handle, path: Path) -> dict[str, Any]:
    """Returns the first set's summary with every set's under `sets`, and saves all samples."""
    summaries, samples = {}, {}
    for name, (examples, collector) in self.sets.items():
      groups = self.wrapped(collector)(examples, run)
      if report := describe_failures(groups):
        if all(episode.score.total is None for group in groups for episode in group):
          raise UserError(f"On the set {name!r}, {report}\nMend the reward, and run this again.")
        if hosts.is_first():
          logging.warning("On the set %r, %s", name, report)
      summaries[name] = summarize(
        groups,
        error_penalty=self.config.reward.error_penalty,
        pass_at=self.config.eval.pass_at,
        level_field=self.config.eval.level_field,
        correct_at=self.config.eval.correct_at,
      )
      summaries[name] |= collector_metrics(episode for group in groups for episode in group)
      for figures in self.figures:
        _add_figures(summaries[name], _computed(figures, groups, run))
      samples[name] = [[sample_record(episode) for episode in group] for group in groups]
    summary = {**next(iter(summaries.values())), "sets": summaries}
    files.write_json(path, {"summary": summary, "samples": samples})
    return summary

  def wrapped(self, collector: GroupCollector) -> Collector:
    """Returns a new one, which starts its random numbers afresh whatever was evaluated before."""
    wrapped: Collector = dataclasses.replace(collector)
    for wrap in self.wrappers:
      wrapped = wrap(wrapped)
    return wrapped

  @sharing.by_first
  def compare(self, before: Path, after: Path) -> dict[str, Any]:
    """Returns the contents of `eval.json` from two saved evaluations."""
    saved = [files.read_json(path) for path in (before, after)]
    first_set = next(iter(self.sets))
    gain = paired_gain(
      *([_graded(group) for group in result["samples"][first_set]] for result in saved),
      error_penalty=self.config.reward.error_penalty,
      correct_at=self.config.eval.correct_at,
    )
    return {"before": saved[0]["summary"], "after": saved[1]["summary"], "gain": gain}


@dataclasses.dataclass(frozen=True)
class Validation:
  """A hook that evaluates every `every` steps, and logs the results with the step's metrics."""

  evaluator: Evaluator
  folder: Path
  every: int

  def __call__(self, run: Handle, metrics: Mapping[str, float]) -> dict[str, float] | None:
    if run.step % self.every:
      return None
    try:
      summary = self.evaluator.evaluate(run, self.folder / f"validation-{run.step}.json")
    except UserError as error:
      # Raising would lose this step. If the reward is dead, the next one stops the run, saved.
      if hosts.is_first():
        logging.warning("Step %d has no validation. %s", run.step, error)
      return None
    return {
      f"eval/{name}/{key}": value
      for name, result in summary["sets"].items()
      for key, value in result.items()
      if isinstance(value, float)
    }


@sharing.by_first
def forget_evaluations(folder: Path, after: int) -> None:
  """Clears the way for the steps that run again. A finished run's results only change name."""
  with files.writing(folder):
    for path in list(folder.glob("*.json")):
      kind, _, step = path.stem.partition("-")
      if step.isdecimal() and int(step) > after:
        if kind in ("validation", "spectra"):
          path.unlink()
        elif kind == "test":
          path.rename(files.unused(folder, f"replaced-{path.stem}-{{}}.json"))


def _computed(figures: Figures, groups: Sequence[Group], run: Handle) -> Mapping[str, float | None]:
  """As a `UserError`, a failure costs a validation and not the step."""
  try:
    return figures(groups, run)
  except (ArithmeticError, LookupError, TypeError, ValueError, AttributeError) as error:
    if isinstance(error, UserError):
      raise
    name = getattr(figures, "__name__", type(figures).__name__)
    raise UserError(f"eval.figures: {name} failed: {type(error).__name__}: {error}") from error


def _add_figures(summary: dict[str, Any], found: Mapping[str, float | None]) -> None:
  """Also lists their names under `figures`. One that is undefined is None, as JSON has no NaN."""
  shown = summary.setdefault("figures", [])
  try:
    numbers = {name: math.nan if x is None else float(x) for name, x in found.items()}
  except (AttributeError, TypeError, ValueError):
    raise UserError(f"eval.figures gave {found!r:.80}. Return numbers by name.") from None
  if taken := sorted(numbers.keys() & summary.keys()):
    raise UserError(f"eval.figures gave {', '.join(taken)}, which the results have. Rename that.")
  summary |= {name: x if math.isfinite(x) else None for name, x in numbers.items()}
  shown += numbers


def _graded(records: Sequence[Mapping[str, Any]]) -> Group:
  """Rebuilds what the statistics read of a saved group."""
  nothing = np.zeros(0, int)
  return [
    Episode(
      Example(record["example"], record["prompt"], media=record.get("media", ())),
      context=(),
      tokens=nothing,
      chosen=nothing,
      turns=nothing,
      score=Score(
        record["reward"],
        outcome=record["outcome"] and Outcome(record["outcome"]),
        unshaped=record.get("unshaped"),
      ),
    )
    for record in records
  ]
