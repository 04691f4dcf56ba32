"""Reductions over the trained tokens of packed rows, shape [R, L].

Per-episode results keep that shape: every token gets its episode's value. An episode is one
contiguous run within a row, so each row is reduced alone. That needs no communication when rows
are sharded, and works whatever range the ids have.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from rl_lm.types import Array, Batch, Tally


def _reduce_runs(reduce: Callable[..., jax.Array], values: jax.Array, batch: Batch) -> jax.Array:
  def one_row(values: jax.Array, episode: jax.Array) -> jax.Array:
    run = jnp.cumsum(jnp.diff(episode, prepend=episode[:1]) != 0)
    return reduce(values, run, num_segments=len(run), indices_are_sorted=True)[run]

  return jax.vmap(one_row)(values, jnp.asarray(batch.layout.episode))


def episode_sum(values: Array, batch: Batch) -> jax.Array:
  """Returns the sum of `values` over each episode's trained tokens."""
  chex.assert_equal_shape([values, batch.mask, batch.layout.episode])
  return _reduce_runs(jax.ops.segment_sum, jnp.where(batch.mask, values, 0), batch)


def episode_mean(values: Array, batch: Batch) -> jax.Array:
  """Returns the mean of `values` over each episode's trained tokens, or 0 if it has none."""
  return episode_sum(values, batch) / jnp.maximum(episode_sum(batch.mask, batch), 1)


def tokens_left(batch: Batch) -> jax.Array:
  """Returns how many trained tokens of the same episode follow each token."""
  seen = jnp.cumsum(batch.mask, axis=1)
  return _reduce_runs(jax.ops.segment_max, seen, batch) - seen


def last_tokens(batch: Batch) -> jax.Array:
  """Returns True at each episode's last trained token, so that episodes can be counted."""
  return (tokens_left(batch) == 0) & batch.mask


def tally(values: Array, where: Array) -> Tally:
  """Returns the sum and the count of the selected values, in float32 and without a gradient."""
  chex.assert_equal_shape([values, where])
  total = jnp.sum(jnp.where(where, values, 0), dtype=jnp.float32)
  return Tally(jax.lax.stop_gradient(total), jnp.sum(where, dtype=jnp.float32))


def weighted_total(losses: jax.Array, batch: Batch) -> jax.Array:
  """Returns this batch's share of the loss: the sum of weight * loss over its trained tokens."""
  chex.assert_equal_shape([losses, batch.mask, batch.weight])
  return jnp.sum(jnp.where(batch.mask, batch.weight, 0) * jnp.where(batch.mask, losses, 0))
