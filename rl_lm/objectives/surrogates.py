"""Per-token policy losses. Arrays have one shape, and the clip widths are scalars."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp

Scalar: TypeAlias = jax.Array | float

# (ratio, advantage, logprob, clip_low, clip_high) -> loss. Where the advantage is 0 it must have
# no gradient, since the training loop may skip such episodes.
Surrogate: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array, Scalar, Scalar], jax.Array]

# (ratio, advantage, clip_low, clip_high) -> by metric name, where each limit of a surrogate acts.
Limits: TypeAlias = Callable[[jax.Array, jax.Array, Scalar, Scalar], Mapping[str, jax.Array]]


def with_limits(limits: Limits, *, reads_widths: bool) -> Callable[[Surrogate], Surrogate]:
  """Returns a decorator by which a surrogate says what it clips, so that the shares are logged."""

  def decorate(surrogate: Surrogate) -> Surrogate:
    vars(surrogate).update(limits=limits, reads_widths=reads_widths)
    return surrogate

  return decorate


def clipped_tokens(
  ratio: jax.Array, advantage: jax.Array, clip_low: Scalar, clip_high: Scalar
) -> dict[str, jax.Array]:
  """Returns where the lower clip, and where the upper clip, removes a token's gradient."""
  chex.assert_equal_shape([ratio, advantage])
  return {
    "clip_low_fraction": (advantage < 0) & (ratio < 1 - clip_low),
    "clip_high_fraction": (advantage > 0) & (ratio > 1 + clip_high),
  }


@with_limits(clipped_tokens, reads_widths=True)
def clipped_surrogate(
  ratio: jax.Array, advantage: jax.Array, logprob: jax.Array, clip_low: Scalar, clip_high: Scalar
) -> jax.Array:
  """Returns PPO's -min(ratio * A, clip(ratio, 1 - clip_low, 1 + clip_high) * A)."""
  del logprob
  low, high = clipped_tokens(ratio, advantage, clip_low, clip_high).values()
  # `minimum` and `clip` would drop part of the gradient of a ratio that lies exactly on a bound.
  return -advantage * jnp.where(low, 1 - clip_low, jnp.where(high, 1 + clip_high, ratio))


@with_limits(lambda *_: {}, reads_widths=False)
def reinforce_surrogate(
  ratio: jax.Array, advantage: jax.Array, logprob: jax.Array, clip_low: Scalar, clip_high: Scalar
) -> jax.Array:
  """Returns -A * logprob, which takes every token as on-policy."""
  del ratio, clip_low, clip_high
  chex.assert_equal_shape([advantage, logprob])
  return -advantage * logprob


def dual_clip_surrogate(*, cap: float = 3.0) -> Surrogate:
  """Returns the clipped surrogate with its loss capped at -cap * A where A is negative."""
  if not cap > 1:
    raise ValueError(f"The dual clip's cap must be above 1, but is {cap}.")

  def capped(ratio: jax.Array, advantage: jax.Array) -> jax.Array:
    return (advantage < 0) & (ratio > cap)

  def limits(ratio: jax.Array, advantage: jax.Array, *widths: Scalar) -> dict[str, jax.Array]:
    own = {"dual_clip_fraction": capped(ratio, advantage)}
    return clipped_tokens(ratio, advantage, *widths) | own

  @with_limits(limits, reads_widths=True)
  def surrogate(
    ratio: jax.Array, advantage: jax.Array, logprob: jax.Array, *widths: Scalar
  ) -> jax.Array:
    ratio = jnp.where(capped(ratio, advantage), cap, ratio)
    return clipped_surrogate(ratio, advantage, logprob, *widths)

  return surrogate


def cispo_surrogate(*, cap: float = 5.0, floor: float = 0.0) -> Surrogate:
  """Returns CISPO's -stop_gradient(clip(ratio, floor, cap)) * A * logprob."""
  if not cap >= 1:
    raise ValueError(f"CISPO's cap is the largest ratio, so at least 1, but is {cap}.")
  if not 0 <= floor <= 1:
    raise ValueError(f"CISPO's floor is the smallest ratio, so from 0 to 1, but is {floor}.")

  def limits(ratio: jax.Array, *_: Scalar) -> dict[str, jax.Array]:
    return {"capped_fraction": ratio > cap} | ({"floored_fraction": ratio < floor} if floor else {})

  @with_limits(limits, reads_widths=False)
  def surrogate(
    ratio: jax.Array, advantage: jax.Array, logprob: jax.Array, *_: Scalar
  ) -> jax.Array:
    chex.assert_equal_shape([ratio, advantage, logprob])
    return -jax.lax.stop_gradient(jnp.clip(ratio, floor, cap)) * advantage * logprob

  return surrogate


def capped_surrogate(*, cap: float = 1.28, keep_gradient: bool = False) -> Surrogate:
  """Returns -min(ratio, cap) * A for either sign of A, as in TIC-GRPO (arXiv 2508.02833).

  Args:
    cap: The largest ratio. Infinity means no cap.
    keep_gradient: Whether a capped token keeps its gradient, with the constant weight `cap`.
      Otherwise it has none.
  """
  if not cap >= 1:
    raise ValueError(f"The cap is the largest ratio, so at least 1, but is {cap}.")

  @with_limits(lambda ratio, *_: {"capped_fraction": ratio > cap}, reads_widths=False)
  def surrogate(
    ratio: jax.Array, advantage: jax.Array, logprob: jax.Array, *_: Scalar
  ) -> jax.Array:
    chex.assert_equal_shape([ratio, advantage, logprob])
    capped = jax.lax.stop_gradient(jnp.minimum(ratio, cap))
    if keep_gradient:
      capped *= 1 + (logprob - jax.lax.stop_gradient(logprob))
    return -advantage * jnp.where(ratio > cap, capped, ratio)

  return surrogate
