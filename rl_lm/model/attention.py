"""Attention over packed rows, in which the responses to a prompt share one copy of it.

`plain_attention` is the definition. `blocked_attention` gives the same values and gradients in
memory linear in the row's length, and skips the blocks that the layout masks entirely.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rl_lm.model.decoder import Attend, Layer
from rl_lm.model.products import KEPT, contract
from rl_lm.types import NO_ID, Layout, PyTree

# Makes the attention of every layer for a batch of rows.
Attention: TypeAlias = Callable[[Layout], Attend]

BLOCK = 128

# Finite, so that a query with nothing to attend to gives numbers rather than NaN.
MASKED = -1e30


def visible(queries: Layout, keys: Layout, window: jax.Array | None = None) -> jax.Array:
  """Returns whether each query may attend to each key, shape [R, queries, keys]."""
  q = Layout(*(jnp.expand_dims(field, 2) for field in queries))
  k = Layout(*(jnp.expand_dims(field, 1) for field in keys))
  distance = jnp.subtract(q.position, k.position)
  related = (q.prefix == k.prefix) & ((k.episode == NO_ID) | (k.episode == q.episode))
  seen = related & (q.prefix != NO_ID) & (distance >= 0)
  return seen if window is None else seen & (distance < window)


def plain_attention(layout: Layout) -> Attend:
  """Returns attention that holds all [L, L] scores at once."""

  def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, layer: Layer, cache: PyTree
  ) -> tuple[jax.Array, PyTree]:
    grouped = q.reshape(*k.shape[:3], -1, q.shape[-1])
    scores = contract("rqhgd,rkhd->rhgqk", grouped, k)
    scores = jnp.where(visible(layout, layout, layer.window)[:, None, None], scores, MASKED)
    out = contract("rhgqk,rkhd->rqhgd", jax.nn.softmax(scores), v)
    return out.reshape(q.shape).astype(q.dtype), cache

  return attend


def blocked_attention(layout: Layout, block: int = BLOCK) -> Attend:
  """Returns attention that works on `block` queries and keys at a time. `block` must divide L."""
  rows, length = layout.position.shape
  blocks = length // block
  tiled = Layout(*(jnp.reshape(x, (rows, blocks, block)).swapaxes(0, 1) for x in layout))
  needed = jax.lax.map(
    lambda queries: visible(queries, layout).any((0, 1)).reshape(blocks, block).any(1), tiled
  )
  # For each block of queries: the key blocks with the needed ones first, and how many those are.
  schedule = jnp.argsort(~needed, axis=1, stable=True), needed.sum(1)

  def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, layer: Layer, cache: PyTree
  ) -> tuple[jax.Array, PyTree]:
    def tile(x: jax.Array) -> jax.Array:  # To [blocks, R, kv_heads, group, block, d].
      x = x.reshape(rows, blocks, block, k.shape[2], -1, x.shape[-1])
      return x.transpose(1, 0, 3, 4, 2, 5)

    out = _blocked(tile(q), tile(k)[:, :, :, 0], tile(v)[:, :, :, 0], tiled, schedule, layer.window)
    return out.transpose(1, 0, 4, 2, 3, 5).reshape(q.shape), cache

  return attend


def packed_attention(layout: Layout) -> Attend:
  """Returns the attention that suits the rows' length."""
  length = layout.position.shape[1]
  if length <= BLOCK or length % BLOCK:
    return plain_attention(layout)
  # Long rows take larger blocks, so that the loops stay short.
  larger = (size for size in (4 * BLOCK, 2 * BLOCK) if length % size == 0 and length >= 8 * size)
  return blocked_attention(layout, next(larger, BLOCK))


def _block_at(index: jax.Array, tree: PyTree) -> PyTree:
  return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), tree)


def _scores(
  q: jax.Array, k: jax.Array, queries: Layout, keys: Layout, window: jax.Array
) -> jax.Array:
  mask = visible(queries, keys, window)[:, None, None]
  return jnp.where(mask, contract("rhgqd,rhkd->rhgqk", q, k), MASKED)


def _forward(
  q: jax.Array, k: jax.Array, v: jax.Array, layout: Layout, schedule: PyTree, window: jax.Array
) -> tuple[jax.Array, PyTree]:
  def query_block(inputs: PyTree) -> tuple[jax.Array, jax.Array]:
    q, queries, (order, count) = inputs

    def add_key_block(i: jax.Array, running: PyTree) -> PyTree:
      peak, mass, out = running
      k_i, v_i, keys = _block_at(order[i], (k, v, layout))
      scores = _scores(q, k_i, queries, keys, window)
      new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
      weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
      out = fade * out + contract("rhgqk,rhkd->rhgqd", weights, v_i)
      return new_peak, fade * mass + weights.sum(-1, keepdims=True), out

    # A peak above MASKED gives masked scores no weight even when there are no others.
    zeros = jnp.zeros((*q.shape[:-1], 1))
    start = zeros + MASKED / 2, zeros, jnp.zeros(q.shape)
    peak, mass, out = jax.lax.fori_loop(0, count, add_key_block, start)
    mass = jnp.maximum(mass, 1)
    return (out / mass).astype(q.dtype), peak + jnp.log(mass)

  results = jax.lax.map(query_block, (q, layout, schedule))
  out, log_mass = (checkpoint_name(x, KEPT) for x in results)
  return out, (q, k, v, layout, schedule, window, out, log_mass)


def _backward(saved: PyTree, d_out: jax.Array) -> PyTree:
  q, k, v, layout, schedule, window, out, log_mass = saved

  def query_block(d_keys_values: PyTree, inputs: PyTree) -> tuple[PyTree, jax.Array]:
    q, queries, (order, count), out, log_mass, d_out = inputs
    baseline = jnp.sum(d_out.astype(jnp.float32) * out, axis=-1, keepdims=True)

    def add_key_block(i: jax.Array, gradients: PyTree) -> PyTree:
      dq, dk, dv = gradients
      k_i, v_i, keys = _block_at(order[i], (k, v, layout))
      weights = jnp.exp(_scores(q, k_i, queries, keys, window) - log_mass)
      d_scores = weights * (contract("rhgqd,rhkd->rhgqk", d_out, v_i) - baseline)
      dq += contract("rhgqk,rhkd->rhgqd", d_scores, k_i)
      dk = dk.at[order[i]].add(contract("rhgqk,rhgqd->rhkd", d_scores, q))
      dv = dv.at[order[i]].add(contract("rhgqk,rhgqd->rhkd", weights, d_out))
      return dq, dk, dv

    dq, dk, dv = jax.lax.fori_loop(0, count, add_key_block, (jnp.zeros(q.shape), *d_keys_values))
    return (dk, dv), dq.astype(q.dtype)

  zeros = jnp.zeros(k.shape), jnp.zeros(v.shape)
  (dk, dv), dq = jax.lax.scan(query_block, zeros, (q, layout, schedule, out, log_mass, d_out))
  return dq, dk.astype(k.dtype), dv.astype(v.dtype), None, None, None


# Loops of a traced length have no automatic reverse derivative.
@jax.custom_vjp
def _blocked(
  q: jax.Array, k: jax.Array, v: jax.Array, layout: Layout, schedule: PyTree, window: jax.Array
) -> jax.Array:
  return _forward(q, k, v, layout, schedule, window)[0]


_blocked.defvjp(_forward, _backward)
