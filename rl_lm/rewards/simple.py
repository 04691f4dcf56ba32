"""Rewards that read no text."""

from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from rl_lm.objectives import overlong_penalty
from rl_lm.types import Group


def none(episodes: Group) -> list[float]:
  """For methods whose collector brings its own scores, as from pairs or from logged rewards."""
  return [0.0] * len(episodes)


def overlong(*, config: ConfigDict, buffer: int = 0) -> Callable[[Group], np.ndarray]:
  """Returns DAPO's length term, which falls from 0 to -1 over the last `buffer` tokens.

  Args:
    config: Has the token limit.
    buffer: By default a fifth of the limit, as in the paper.
  """
  limit = config.rollout.max_new_tokens
  buffer = buffer or max(limit // 5, 1)
  overlong_penalty(np.zeros(0), limit, buffer)  # Refuses a bad buffer now.

  def reward(episodes: Group) -> np.ndarray:
    return overlong_penalty(np.array([len(episode.tokens) for episode in episodes]), limit, buffer)

  return reward
