"""Per-token policy losses. Arrays have one shape, and the clip widths are scalars."""

from collections.abc import Callable
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp

Scalar: TypeAlias = jax.Array | float

# (ratio, advantage, logprob, clip_low, clip_high) -> loss. Where the advantage is 0 it must have
# no gradient, since the training loop may skip such episodes.
Surrogate: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array, Scalar, Scalar], jax.Array]


def clipped_tokens(
  ratio: jax.Array, advantage: jax.Array, clip_low: Scalar, clip_high: Scalar
) -> tuple[jax.Array, jax.Array]:
  """Returns where the lower clip, and where the upper clip, removes a token's gradient."""
  chex.assert_equal_shape([ratio, advantage])
  return (advantage < 0) & (ratio < 1 - clip_low), (advantage > 0) & (ratio > 1 + clip_high)


def clipped_surrogate(
  ratio: jax.Array, advantage: jax.Array, logprob: jax.Array, clip_low: Scalar, clip_high: Scalar
) -> jax.Array:
  """Returns PPO's -min(ratio * A, clip(ratio, 1 - clip_low, 1 + clip_high) * A)."""
  del logprob
  low, high = clipped_tokens(ratio, advantage, clip_low, clip_high)
  # `minimum` and `clip` would drop part of the gradient of a ratio that lies exactly on a bound.
  return -advantage * jnp.where(low, 1 - clip_low, jnp.where(high, 1 + clip_high, ratio))


def dual_clip_surrogate(*, cap: float = 3.0) -> Surrogate:
  """Returns the clipped surrogate with its loss capped at -cap * A where A is negative."""
  if not cap > 1:
    raise ValueError(f"The dual clip's cap must be above 1, but is {cap}.")

  def surrogate(
    ratio: jax.Array, advantage: jax.Array, logprob: jax.Array, clip_low: Scalar, clip_high: Scalar
  ) -> jax.Array:
    ratio = jnp.where((advantage < 0) & (ratio > cap), cap, ratio)
    return clipped_surrogate(ratio, advantage, logprob, clip_low, clip_high)

  return surrogate


def cispo_surrogate(*, cap: float = 5.0) -> Surrogate:
  """Returns CISPO's -stop_gradient(min(ratio, cap)) * A * logprob, which ignores the widths."""
  if not cap >= 1:
    raise ValueError(f"CISPO's cap is the largest ratio, so at least 1, but is {cap}.")

  def surrogate(
    ratio: jax.Array, advantage: jax.Array, logprob: jax.Array, clip_low: Scalar, clip_high: Scalar
  ) -> jax.Array:
    del clip_low, clip_high
    chex.assert_equal_shape([ratio, advantage, logprob])
    return -jax.lax.stop_gradient(jnp.minimum(ratio, cap)) * advantage * logprob

  return surrogate
