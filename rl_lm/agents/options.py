"""The agent's settings."""

import dataclasses
import math

from rl_lm.errors import UserError


@dataclasses.dataclass(frozen=True, kw_only=True)
class PpoOptions:
  """The size of the agent, and how it is trained.

  Attributes:
    width: Of the hidden layers.
    layers: How many hidden layers the policy has. The value network has as many of its own.
    rollout_steps: The environment steps that are collected for each training step.
    epochs: Passes over them.
    minibatches: Updates in each pass.
    learning_rate: Of Adam.
    discount: Gamma.
    trace_decay: GAE's lambda.
    clip: The ratio is clipped at 1 +- clip.
    entropy_coefficient: The weight of the entropy bonus.
    value_coefficient: The weight of the value loss.
    max_gradient_norm: Larger gradients are scaled down to it.
    reward_scale: Multiplies rewards for training. Reported returns are the environment's own.
  """

  width: int = 64
  layers: int = 2
  rollout_steps: int = 1024
  epochs: int = 4
  minibatches: int = 4
  learning_rate: float = 3e-4
  discount: float = 0.99
  trace_decay: float = 0.95
  clip: float = 0.2
  entropy_coefficient: float = 0.01
  value_coefficient: float = 0.5
  max_gradient_norm: float = 0.5
  reward_scale: float = 1.0

  def __post_init__(self) -> None:
    for name in (field.name for field in dataclasses.fields(PpoOptions)):  # A recipe may add more.
      value = getattr(self, name)
      if name in ("width", "layers", "rollout_steps", "epochs", "minibatches"):
        allowed, wanted = isinstance(value, int) and value >= 1, "a whole number of at least 1"
      elif name in ("discount", "trace_decay"):
        allowed, wanted = 0 <= value <= 1, "from 0 to 1"
      elif name in ("clip", "max_gradient_norm", "reward_scale"):
        allowed, wanted = 0 < value < math.inf, "finite and above 0"
      else:
        allowed, wanted = 0 <= value < math.inf, "finite and at least 0"
      if not allowed:
        raise UserError(f"The agent's {name} must be {wanted}, but is {value}.")
    if self.rollout_steps % self.minibatches:
      raise UserError(
        f"The agent's rollout_steps ({self.rollout_steps}) must be a multiple of its minibatches "
        f"({self.minibatches})."
      )
