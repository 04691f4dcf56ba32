"""Rewards that read no text."""

import numpy as np
from ml_collections import ConfigDict

from rl_lm.objectives import overlong_penalty
from rl_lm.types import Group


def none(episodes: Group) -> list[float]:
  """For methods whose collector brings its own scores, as from pairs or from logged rewards."""
  return [0.0] * len(episodes)


class Overlong:
  """DAPO's length term, which falls from 0 to -1 over the last `buffer` tokens.

  Args:
    config: Has the token limit.
    buffer: By default a fifth of the limit, as in the paper.
  """

  is_shaping = True

  def __init__(self, *, config: ConfigDict, buffer: int = 0) -> None:
    self._limit = config.rollout.max_new_tokens
    self._buffer = buffer or max(self._limit // 5, 1)
    self([])  # Refuses a bad buffer now.

  def __call__(self, episodes: Group) -> np.ndarray:
    lengths = np.array([episode.spent + len(episode.tokens) for episode in episodes])
    return overlong_penalty(lengths, self._limit, self._buffer)
