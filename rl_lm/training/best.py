"""Which of a stage's checkpoints is the best, and so is never pruned."""

import dataclasses
import math
import statistics
from collections.abc import Mapping

from ml_collections import ConfigDict


@dataclasses.dataclass
class Best:
  """The best step so far. Test sets have no say, and a tie goes to the earlier step.

  Attributes:
    step: The step, or None while there is none.
    reward: Its mean reward on the first validation set. Without one, the mean training reward of
      the `checkpoint.every` steps up to it.
    recent: The latest steps' training rewards.
  """

  step: int | None = None
  reward: float | None = None
  recent: list[float] = dataclasses.field(default_factory=list)

  def offer(self, step: int, metrics: Mapping[str, float], due: bool, config: ConfigDict) -> None:
    """Notes a step's metrics. `due` says whether the step is saved in any case."""
    every, reward = config.checkpoint.every, None
    if config.data.validation:
      found = (x for k, x in metrics.items() if k.startswith("eval/") and k.endswith("/reward"))
      reward = next(found, None) if every or due else None
    elif math.isfinite(metrics.get("reward", math.nan)):
      self.recent = [*self.recent, float(metrics["reward"])][-max(every, 1) :]
      reward = statistics.fmean(self.recent) if due else None
    if reward is not None and (self.reward is None or reward > self.reward):
      self.step, self.reward = step, float(reward)
