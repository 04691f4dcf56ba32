"""Rejection-sampling fine-tuning, as an advantage. See docs/rejection_sampling.md."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.objectives._names import check_name
from rl_lm.objectives.reductions import episode_weights
from rl_lm.types import Advantage, Episode, Group


def rejection(
  *,
  config: Any = None,
  accept: str = "correct",
  threshold: float = 1.0,
  best: int = 0,
  unique: bool = False,
) -> Advantage:
  """Gives rejected episodes 0, and kept ones the factor that takes the others out of the reduction.

  With the surrogate -A * log pi, the batch's loss is then the supervised loss of the kept episodes,
  however few they are.

  Args:
    config: The run's, for its reduction and `eval.correct_at`. Without one, the token mean and 1.
    accept: `correct`, `threshold` or `all`. Correct is what an evaluation counts so, and a
      length term has no say in it.
    threshold: The least reward that `threshold` accepts.
    best: Keeps only this many of a group's accepted episodes, by reward. 0 keeps all.
    unique: Whether a response that a group repeats counts once.
  """
  check_name("accept", accept, ("correct", "threshold", "all"))
  if best < 0 or not math.isfinite(threshold):
    raise ValueError(f"best must be at least 0 and threshold finite, but are {best}, {threshold}.")
  reduction = config.objective.reduction if config else "token_mean"
  correct_at = config.eval.correct_at if config else 1.0

  def accepts(episode: Episode) -> bool:
    score = episode.score
    if score.total is None or not episode.chosen.any():
      return False
    if accept == "correct":
      return score.is_correct(correct_at)
    return accept == "all" or score.total >= threshold

  def keep(group: Group) -> list[bool]:
    accepted = [place for place, episode in enumerate(group) if accepts(episode)]
    firsts: dict[Any, int] = {}
    for place in sorted(accepted, key=lambda place: -(group[place].score.total or 0)):
      episode = group[place]
      firsts.setdefault((episode.context, episode.tokens.tobytes()) if unique else place, place)
    kept = set(list(firsts.values())[: best or None])
    return [place in kept for place in range(len(group))]

  def advantage(groups: Sequence[Group]) -> list[list[np.ndarray]]:
    episodes = [episode for group in groups for episode in group]
    kept = np.array([is_kept for group in groups for is_kept in keep(group)], bool)
    lengths = np.array([e.chosen.sum() * (e.score.total is not None) for e in episodes], int)
    wanted, given = (episode_weights(reduction, x, 1) for x in (lengths * kept, lengths))
    factors = iter(np.divide(wanted, given, out=np.zeros_like(wanted), where=kept))
    return [[np.full(len(e.tokens), next(factors), np.float32) for e in group] for group in groups]

  return advantage
