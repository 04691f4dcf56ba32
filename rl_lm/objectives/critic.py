"""A value head on the policy's own hidden states, for PPO and actor-critic."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax

from rl_lm.objectives.segments import tally, weighted_total
from rl_lm.objectives.values import clipped_value_loss
from rl_lm.types import Batch, Heads, Objective, PyTree, Tally, TokenStats


def scalar_head(learning_rate: float, *, needs_old: bool = False) -> Heads:
  """Returns a linear head with its own Adam. Its output, `value`, starts at 0."""
  if not 0 <= learning_rate < math.inf:
    raise ValueError(f"The head's learning_rate must be finite and at least 0: {learning_rate}.")

  def init(key: jax.Array, width: int, vocab_size: int) -> PyTree:
    return {"weight": jnp.zeros(width), "bias": jnp.zeros(())}

  def apply(head: PyTree, hidden: jax.Array, batch: Batch) -> dict[str, jax.Array]:
    return {"value": jnp.sum(hidden * head["weight"], axis=-1, dtype=jnp.float32) + head["bias"]}

  return Heads(init, apply, optax.adam(learning_rate), needs_old)


def value_head(
  *, coefficient: float = 0.1, clip: float = 0.2, learning_rate: float = 1e-4
) -> Callable[[Objective], Objective]:
  """Returns what adds coefficient * `clipped_value_loss` to an objective.

  The loss reads the columns `old_value` and `value_target`, and covers every trained token, also
  in episodes that a trust region drops.

  Args:
    coefficient: The weight of the value loss, which decides how hard it pulls on the shared layers.
    clip: How far a value may usefully move from its old one. Infinity means no clip.
    learning_rate: Of the head alone.
  """
  if not (0 < coefficient < math.inf and clip > 0):
    raise ValueError(f"coefficient and clip must be above 0, but are {coefficient} and {clip}.")
  heads = scalar_head(learning_rate, needs_old=True)

  def with_value_loss(objective: Objective) -> Objective:
    def loss(
      stats: TokenStats, batch: Batch, coefficients: Mapping[str, jax.Array]
    ) -> tuple[jax.Array, Mapping[str, Tally]]:
      assert stats.heads is not None
      total, metrics = objective.loss(stats, batch, coefficients)
      columns = stats.heads["value"], batch.columns["old_value"], batch.columns["value_target"]
      value, old, target = (jnp.where(batch.mask, x, 0) for x in columns)
      losses = clipped_value_loss(value, old, target, clip)
      own = {"value": tally(value, batch.mask), "value_loss": tally(losses, batch.mask)}
      return total + coefficients["value"] * weighted_total(losses, batch), {**metrics, **own}

    return dataclasses.replace(
      objective,
      loss=loss,
      coefficients={**objective.coefficients, "value": coefficient},
      heads=heads,
      needs_zero_advantages=True,
    )

  return with_value_loss
