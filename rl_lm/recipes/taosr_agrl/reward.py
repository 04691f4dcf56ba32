"""The rule-aware reward, and the figures that an evaluation reports."""

import collections
import math
import statistics
from collections.abc import Sequence

from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.options import check_within
from rl_lm.recipes.taosr_agrl.rows import check_rows_are_graded, gold_of
from rl_lm.recipes.taosr_agrl.rules import RuleTable, table_of
from rl_lm.recipes.taosr_agrl.wording import Reading, read
from rl_lm.rollout.seams import Handle
from rl_lm.types import Episode, Example, Group, Outcome, Score


def marks(table: RuleTable, reading: Reading, example: Example) -> dict[str, float]:
  """Returns 1 or 0 for each dimension and for the opening grade, before any gate.

  Grades that the gold leaves open are right only if, together with it, they fit a rule.
  """
  gold = gold_of(example)
  allowed = {name: grade for name, grade in reading.grades.items() if grade in gold[name]}
  fixed = {name: grades[0] for name, grades in gold.items() if len(grades) == 1}
  fit = len(fixed) == len(gold) or bool(table.matching(allowed | fixed))
  return {name: float(name in allowed and (name in fixed or fit)) for name in gold}


class RuleReward:
  """R = gate * (the weighted marks of the dimensions + reasoning * [adheres and is consistent]).

  Args:
    config: Names the rule table.
    reasoning: The weight of the last term. The dimensions share the rest of 1.
    weights: Their proportions, in the table's order. By default they are equal.
    leak: The gate's value if the opening grade is wrong or the form is broken. Otherwise it is 1.
    outcome_only: Whether R is just the gate, as in the paper's GRPO baseline.
  """

  needs_answer = True
  needs_timeout = False

  def __init__(
    self,
    *,
    config: ConfigDict,
    reasoning: float = 0.2,
    weights: Sequence[float] = (),
    leak: float = 0.0,
    outcome_only: bool = False,
  ) -> None:
    check_rows_are_graded(config)
    self._table = table_of(config)
    check_within(0, 1, "rule_reward", reasoning=reasoning, leak=leak)
    self._weights = _shares(self._table.dimensions, weights, 1 - reasoning)
    self._reasoning, self._leak, self._outcome_only = reasoning, leak, outcome_only

  def __call__(self, episodes: Group) -> list[Score]:
    return [self._score(episode) for episode in episodes]

  def _score(self, episode: Episode) -> Score:
    table, reading = self._table, read(self._table, episode)
    right = marks(table, reading, episode.example)
    follows, agrees = reading.follows(table), reading.agrees(table)
    shaped = sum(weight * right[name] for name, weight in self._weights.items())
    shaped += self._reasoning * (follows and agrees)
    outcome = Outcome.CORRECT if right[table.overall] else Outcome.WRONG
    if reading.conclusion is None:
      outcome = Outcome.MALFORMED
    gate = 1.0 if outcome == Outcome.CORRECT else self._leak
    parts = right | {"rule_adherence": float(follows), "self_consistency": float(agrees)}
    # Rounded, or equal rewards that were summed from other terms could pass for a signal.
    return Score(gate if self._outcome_only else round(gate * shaped, 12), parts, outcome)


class RuleFigures:
  """Accuracy, F1 and rule adherence over a set. A malformed response counts against all three."""

  def __init__(self, *, config: ConfigDict) -> None:
    check_rows_are_graded(config)
    self._table = table_of(config)

  def __call__(self, groups: Sequence[Group], run: Handle) -> dict[str, float]:
    table = self._table
    found = [(read(table, e), gold_of(e.example)) for group in groups for e in group]
    pairs = [
      (gold[table.overall][0], reading.conclusion and reading.grades[table.overall])
      for reading, gold in found
    ]
    by_grade = _f1_scores(table, pairs)
    figures = {
      "accuracy": statistics.fmean(gold == given for gold, given in pairs),
      "macro_f1": statistics.fmean(by_grade.values()),
      "rule_adherence": statistics.fmean(reading.follows(table) for reading, _ in found),
      "self_consistency": statistics.fmean(reading.agrees(table) for reading, _ in found),
      **{f"f1/{grade}": score for grade, score in by_grade.items()},
    }
    for name in table.dimensions:
      if right := [[r.grades.get(name)] == gold[name] for r, gold in found if len(gold[name]) == 1]:
        figures[f"accuracy/{name}"] = statistics.fmean(right)
    return figures


def _f1_scores(table: RuleTable, pairs: Sequence[tuple[str, str | None]]) -> dict[str, float]:
  """Returns 2 TP / (2 TP + FP + FN) for each grade that is some row's gold, or was given."""
  hits = collections.Counter(gold for gold, given in pairs if gold == given)
  seen = collections.Counter(grade for pair in pairs for grade in pair)
  return {g: 2 * hits[g] / seen[g] for g in table.grades[table.overall] if seen[g]}


def _shares(names: Sequence[str], weights: Sequence[float], total: float) -> dict[str, float]:
  weights = [1.0] * len(names) if weights in ((), []) else weights
  fits = isinstance(weights, list | tuple) and len(weights) == len(names) and any(weights)
  if not fits or not all(isinstance(w, int | float) and 0 <= w < math.inf for w in weights):
    raise UserError(
      f"rule_reward.weights is {weights!r}, but must have a number from 0 up for each of "
      f"{', '.join(names)}, and not only zeros."
    )
  return {name: total * w / sum(weights) for name, w in zip(names, weights, strict=True)}
