"""The default prompt source."""

from collections.abc import Sequence

import numpy as np

from rl_lm.rollout.seams import Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Example, Group


class UniformSource:
  """Goes through the examples in a new order each epoch.

  Its place follows from the step alone, so a resumed run cannot lose it.
  """

  def __init__(self, examples: Sequence[Example], stream: Stream = Stream.PROMPT_ORDER) -> None:
    self._examples, self._stream = examples, stream
    self._shuffled_for: tuple[int, int] | None = None
    self._order = np.arange(len(examples))

  def examples(self, count: int, run: Handle) -> list[Example]:
    """Returns the next `count` examples, running on into the next epoch if need be."""
    chosen = []
    for drawn in range(run.step * count, (run.step + 1) * count):
      epoch, place = divmod(drawn, len(self._examples))
      if self._shuffled_for != (run.seed, epoch):
        random = np.random.default_rng((run.seed, self._stream, epoch))
        self._shuffled_for, self._order = (run.seed, epoch), random.permutation(len(self._order))
      chosen.append(self._examples[self._order[place]])
    return chosen

  def observe(self, groups: Sequence[Group]) -> None:
    """Results do not change the order."""
