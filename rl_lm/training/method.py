"""An RL method, as the loop sees it."""

import dataclasses
from collections.abc import Sequence

import optax

from rl_lm.rollout.seams import Annotator, Collector, Hook, PromptSource
from rl_lm.types import Advantage, Objective, Reward


@dataclasses.dataclass(frozen=True)
class Method:
  """A method's seams.

  Attributes:
    stateful: Any others that the collector calls, and whose state must be saved.
    reward: The collector's. With it, a checkpoint need not wait for the scores of a later batch.
    model: The name of the one that learns.
  """

  source: PromptSource
  collector: Collector
  advantage: Advantage
  objective: Objective
  optimizer: optax.GradientTransformation
  annotators: Sequence[Annotator] = ()
  hooks: Sequence[Hook] = ()
  stateful: Sequence[object] = ()
  reward: Reward | None = None
  model: str = "policy"
