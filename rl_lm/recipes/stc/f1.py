"""The critic's F1: the harmonic mean of its accuracy on what is right and on what is wrong."""

import itertools
import statistics
from collections.abc import Iterable, Sequence

from ml_collections import ConfigDict

from rl_lm.recipes.stc.rewards import CONSISTENCY, FORMAT
from rl_lm.rollout.seams import Handle
from rl_lm.types import Group, Outcome, Score

_COUNTS = ("right_steps", "right_steps_passed", "wrong_steps", "wrong_steps_caught")


def f1_figures(
  name: str, right: int, passed: int, wrong: int, caught: int
) -> dict[str, float | None]:
  """Returns the F1 and both accuracies, from each class's size and how many were judged so."""
  on_right, on_wrong = passed / right if right else None, caught / wrong if wrong else None
  f1 = (
    None if on_right is None or on_wrong is None else statistics.harmonic_mean([on_right, on_wrong])
  )
  return {f"{name}_f1": f1, f"right_{name}_accuracy": on_right, f"wrong_{name}_accuracy": on_wrong}


def count_verdicts(pairs: Iterable[tuple[int | None, int | None]]) -> list[int]:
  """Returns the counts for `f1_figures` from labels and verdicts. No verdict is a miss."""
  counts = {1: [0, 0], 0: [0, 0]}
  for label, verdict in pairs:
    if label is not None:
      counts[label][0] += 1
      counts[label][1] += verdict == label
  return counts[1] + counts[0]


def score_verdicts(
  steps: Sequence[tuple[str, int | None]], verdicts: Sequence[int | None]
) -> Score:
  """Grades a labelled solution's critiques: correct if none errs up to its first wrong step."""
  pairs = list(itertools.zip_longest((label for _, label in steps), verdicts))
  last = next((place for place, (label, _) in enumerate(pairs) if label == 0), len(pairs))
  correct = all(label in (None, verdict) for label, verdict in pairs[: last + 1])
  parts: dict[str, float] = dict(zip(_COUNTS, count_verdicts(pairs), strict=True))
  parts[FORMAT] = statistics.fmean(verdict is not None for _, verdict in pairs)
  return Score(float(correct), parts, Outcome.CORRECT if correct else Outcome.WRONG)


class CritiqueF1:
  """A set's figures: `step_f1` if its steps are labelled, or the last verdict's `answer_f1`."""

  def __init__(self, *, config: ConfigDict | None = None) -> None:
    self._correct_at = config.eval.correct_at if config else 1.0

  def __call__(self, groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
    scores = [e.score for group in groups for e in group if FORMAT in e.score.parts]
    if not scores:
      return {}
    found: dict[str, float | None] = {FORMAT: statistics.fmean(s.parts[FORMAT] for s in scores)}
    if labelled := [s.parts for s in scores if CONSISTENCY not in s.parts]:
      right, passed, wrong, caught = (int(sum(p[name] for p in labelled)) for name in _COUNTS)
      found |= f1_figures("step", right, passed, wrong, caught)
      found |= {"right_steps": right, "wrong_steps": wrong}
    if solved := [s for s in scores if CONSISTENCY in s.parts]:
      grades = [int(score.is_correct(self._correct_at)) for score in solved]
      agreed = [score.parts[CONSISTENCY] for score in solved]
      pairs = ((z, z if agrees else None) for z, agrees in zip(grades, agreed, strict=True))
      found |= f1_figures("answer", *count_verdicts(pairs)) | {
        CONSISTENCY: statistics.fmean(agreed)
      }
    return found
