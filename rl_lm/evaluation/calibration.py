"""How well a model's confidence tracks whether it is right."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.types import Group

# The metric of an episode, from 0 to 1, that a collector gives and `Calibration` reads.
CONFIDENCE = "confidence"


def expected_calibration_error(
  confidences: Sequence[float], correct: Sequence[bool], bins: int = 10
) -> float:
  """Returns the sum over equal bins of their share times |accuracy - mean confidence|.

  A bin is (low, high], and 0 lies in the first.
  """
  places = np.searchsorted(np.arange(1, bins) / bins, confidences)
  gaps = np.bincount(places, np.subtract(correct, confidences, dtype=float))
  return float(np.abs(gaps).sum() / len(confidences))


def auroc(scores: Sequence[float], grades: Sequence[float]) -> float | None:
  """Returns the chance that, of two with unequal grades, the better one has the higher score.

  Equal scores count 1/2. If all grades are equal, returns None.
  """
  values, levels = np.asarray(scores, float), np.asarray(grades, float)
  wins = pairs = 0
  for level in np.unique(levels)[1:]:
    better, worse = values[levels == level], np.sort(values[levels < level])
    wins += (worse.searchsorted(better, "left") + worse.searchsorted(better, "right")).sum() / 2
    pairs += len(better) * len(worse)
  return float(wins / pairs) if pairs else None


class Calibration:
  """For `eval.figures`: `ece` and `auroc` of the answers with a confidence, and their share."""

  def __init__(self, *, config: ConfigDict, bins: int = 10) -> None:
    if bins < 1:
      raise UserError(f"calibration.bins is {bins}, but must be at least 1.")
    if not config.eval.collector:
      raise UserError(
        "The figure calibration reads each answer's confidence. Set eval.collector=cot_decoding, "
        "with cot_decoding.branches=1 for greedy answers, or take it out of eval.figures."
      )
    self._bins, self._correct_at = bins, config.eval.correct_at

  def __call__(self, groups: Sequence[Group], run: object) -> dict[str, float | None]:
    graded = [episode for group in groups for episode in group if episode.score.total is not None]
    rated = [episode for episode in graded if CONFIDENCE in episode.metrics]
    sure = [episode.metrics[CONFIDENCE] for episode in rated]
    correct = [episode.score.is_correct(self._correct_at) for episode in rated]
    return {
      "ece": expected_calibration_error(sure, correct, self._bins) if rated else None,
      "auroc": auroc(sure, correct),
      "with_confidence": len(rated) / len(graded) if graded else None,
    }
