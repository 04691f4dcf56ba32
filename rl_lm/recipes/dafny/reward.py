"""The reward for a specification, and the rates that an evaluation reports."""

import itertools
import math
import statistics
from collections.abc import Sequence

from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.evaluation.statistics import pass_at_k
from rl_lm.recipes.dafny.forms import FORMS, Form
from rl_lm.recipes.dafny.grading import Grade, Rung, grade
from rl_lm.recipes.dafny.programs import Program, read_program
from rl_lm.recipes.dafny.verifier import verifier_of
from rl_lm.rollout.seams import Handle
from rl_lm.types import Example, Group, Outcome, Score

_RATES = {"valid": Rung.VALID, "verified": Rung.VERIFIED, "strong": Rung.STRONG}


class SpecificationReward:
  """A `Reward` that pays for each rung. A response is correct if it is strong, whatever it earns.

  Args:
    malformed: For clauses that do not parse or type-check.
    syntax: For those that do.
    verification: Is added if the program verifies.
    strength: Is added if it also assumes no more than the reference, and promises no less.
    config: Has the section `verifier`.
  """

  concurrent, needs_timeout = True, False

  def __init__(
    self,
    *,
    malformed: float = 0.01,
    syntax: float = 0.2,
    verification: float = 0.4,
    strength: float = 0.4,
    config: ConfigDict | None = None,
  ) -> None:
    if not all(0 <= x < math.inf for x in (malformed, syntax, verification, strength)):
      raise UserError(
        "specification.malformed, .syntax, .verification and .strength must be finite and 0 or "
        "more, as a cheat earns 0."
      )
    self._totals = [0.0, malformed, *itertools.accumulate([syntax, verification, strength])]
    self._verifier = verifier_of(config)

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Refuses rows that `dafny_programs` did not make."""
    for example in examples[:1]:
      _task_of(example)

  def __call__(self, episodes: Group) -> list[Score]:
    forms, programs = zip(*(_task_of(episode.example) for episode in episodes), strict=True)
    responses = [(program, e.text) for program, e in zip(programs, episodes, strict=True)]
    return [self._score(found) for found in grade(self._verifier, forms[0], responses)]

  def _score(self, found: Grade) -> Score:
    if (rung := found.rung) is None:
      return Score(None, error=found.why)
    parts = {name: float(rung >= least) for name, least in _RATES.items()}
    parts |= {"refused": float(rung == Rung.REFUSED), "gave_up": float(found.gave_up)}
    wrong = Outcome.WRONG if rung >= Rung.VALID else Outcome.MALFORMED
    outcome = Outcome.CORRECT if rung == Rung.STRONG else wrong
    return Score(self._totals[rung], parts, outcome)


def _task_of(example: Example) -> tuple[Form, Program]:
  match example.fields:
    case {"form": str(form), "program": str(source)} if form in FORMS:
      return FORMS[form], read_program(source)
  raise UserError(f"{example.id} has no reference program. Set data.row_function=dafny_programs.")


class SpecificationRates:
  """`eval.figures`: the share of responses on each rung, and `verified@k` for `eval.pass_at`."""

  def __init__(self, *, config: ConfigDict) -> None:
    self._pass_at = config.eval.pass_at

  def __call__(self, groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
    graded = [[e.score.parts for e in group if e.score.total is not None] for group in groups]
    figures = {
      name: _mean([parts[name] for group in graded for parts in group])
      for name in (*_RATES, "refused")
    }
    counts = [(len(group), int(sum(parts["verified"] for parts in group))) for group in graded]
    for k in self._pass_at:
      figures[f"verified@{k}"] = _mean([pass_at_k(n, c, k) for n, c in counts if n >= k])
    return figures


def _mean(values: Sequence[float]) -> float | None:
  return statistics.fmean(values) if values else None
