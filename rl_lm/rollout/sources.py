"""The default prompt source."""

import functools
from collections.abc import Sequence

import numpy as np

from rl_lm.rollout.seams import Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Example, Group


class UniformSource:
  """Goes through the examples in a new order each epoch.

  Its place follows from the step alone, so a resumed run cannot lose it.
  """

  keeps_media = True

  def __init__(self, examples: Sequence[Example], stream: Stream = Stream.PROMPT_ORDER) -> None:
    self._examples, self._stream = examples, stream
    self._order = functools.lru_cache(maxsize=16)(self._shuffle)  # Each refill has its own.

  def examples(self, count: int, run: Handle) -> list[Example]:
    """Returns the next `count` examples, running on into the next epoch if need be."""
    chosen = []
    for drawn in range(run.step * count, (run.step + 1) * count):
      epoch, place = divmod(drawn, len(self._examples))
      chosen.append(self._examples[self._order(run.seed, epoch)[place]])
    return chosen

  def observe(self, groups: Sequence[Group]) -> None:
    """Results do not change the order."""

  def _shuffle(self, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng((seed, self._stream, epoch)).permutation(len(self._examples))
