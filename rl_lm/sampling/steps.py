"""The sampler's device programs: prefill and decode.

There are two caches. A prompt's keys and values lie once in a slot of the prefix cache. Each row
of the decode batch points at a slot, and keeps only its response's in the row cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from rl_lm.model.attention import MASKED, Attention
from rl_lm.model.decoder import Attend, Decoder, Layer
from rl_lm.model.products import contract, project_few
from rl_lm.sampling.logits import SamplingParams, draw, sampling_logprobs
from rl_lm.types import NO_ID, Array, Layout, PyTree


class Cache(NamedTuple):
  """Keys and values, each of shape [layers, slots or rows, kv_heads, length, head_dim]."""

  keys: jax.Array
  values: jax.Array


class RowInputs(NamedTuple):
  """What R rows need for up to K decode steps.

  Attributes:
    token: The token that each row reads next, shape [R].
    length: How many response tokens it has, shape [R].
    live: Whether it is still writing, shape [R].
    slot: Its prefix's slot, shape [R].
    rank: Its place among the rows of that slot, shape [R].
    prefix_length: Shape [R].
    members: The inverse of slot and rank: the row at each, shape [slots, rows per slot].
    forced: Tokens to take in place of sampled ones, or NO_ID, shape [K, R].
    uniforms: Random numbers, shape [K, R, 2].
    pause_at: Decoding returns to the host once no more than this many rows are live.
  """

  token: Array
  length: Array
  live: Array
  slot: Array
  rank: Array
  prefix_length: Array
  members: Array
  forced: Array
  uniforms: Array
  pause_at: Array


class Drawn(NamedTuple):
  """What each step gave each row, shape [K, R, ...]."""

  token: jax.Array
  logprob: jax.Array
  entropy: jax.Array
  hidden: jax.Array | None


def prefill(
  decoder: Decoder,
  attention: Attention,
  params: PyTree,
  prefixes: Cache,
  tokens: jax.Array,
  slots: jax.Array,
) -> Cache:
  """Writes the keys and values of `tokens` [N, P], padded on the right, into `slots` [N]."""
  positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
  causal = attention(Layout(jnp.full_like(tokens, NO_ID), jnp.zeros_like(tokens), positions))

  def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, layer: Layer, cache: Cache
  ) -> tuple[jax.Array, Cache]:
    cache = jax.tree.map(
      lambda old, new: old.at[layer.number, slots].set(new.swapaxes(1, 2)), cache, Cache(k, v)
    )
    return causal(q, k, v, layer, cache)

  return decoder.forward(params, tokens, positions, attend, prefixes).cache


def decode(
  decoder: Decoder,
  sampling: SamplingParams,
  params: PyTree,
  prefixes: Cache,
  cache: Cache,
  rows: RowInputs,
) -> tuple[Cache, Drawn, jax.Array]:
  """Decodes until K steps are done or enough rows have ended. Also returns the steps taken."""
  steps, count = rows.forced.shape
  head = decoder.head(params)

  def unfinished(state: PyTree) -> jax.Array:
    i, rows, _, _ = state
    return (i < steps) & (rows.live.sum() > rows.pause_at)

  def step(state: PyTree) -> PyTree:
    i, rows, cache, drawn = state
    positions = (rows.prefix_length + rows.length)[:, None]
    attend = _cached_attention(prefixes, rows)
    hidden, cache, _ = decoder.forward(params, rows.token[:, None], positions, attend, cache)
    logits = project_few(head, hidden[:, 0])
    for process in sampling.processors:
      logits = process(logits, rows.token, rows.length)
    logprobs = sampling_logprobs(logits, sampling)
    probs = jnp.exp(logprobs)
    free = rows.forced[i] == NO_ID
    token = jnp.where(free, draw(probs, rows.uniforms[i]), rows.forced[i])
    new = Drawn(
      token,
      jnp.take_along_axis(logprobs, token[:, None], axis=1)[:, 0],
      -jnp.sum(probs * jnp.where(probs > 0, logprobs, 0), axis=-1),
      hidden[:, 0] if sampling.keep_hidden else None,
    )
    length = rows.length + rows.live
    stopped = free & jnp.isin(token, jnp.array(sampling.stop_ids, jnp.int32))
    live = rows.live & ~stopped & (length < sampling.max_new_tokens)
    drawn = jax.tree.map(lambda history, value: history.at[i].set(value), drawn, new)
    return i + 1, rows._replace(token=token, length=length, live=live), cache, drawn

  zeros = jnp.zeros((steps, count))
  hidden = jnp.zeros((steps, count, decoder.arch.width), decoder.dtype)
  empty = Drawn(zeros.astype(jnp.int32), zeros, zeros, hidden if sampling.keep_hidden else None)
  taken, _, cache, drawn = jax.lax.while_loop(unfinished, step, (jnp.int32(0), rows, cache, empty))
  return cache, drawn, taken


def _cached_attention(prefixes: Cache, rows: RowInputs) -> Attend:
  """One softmax over a row's prefix and its own tokens.

  Queries travel to their prefix's slot and back, so its keys are read once for the whole group.
  """

  def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, layer: Layer, cache: Cache
  ) -> tuple[jax.Array, Cache]:
    count, _, kv_heads, head_dim = k.shape
    place = layer.number, jnp.arange(count), slice(None), rows.length
    cache = jax.tree.map(lambda old, new: old.at[place].set(new[:, 0]), cache, Cache(k, v))
    shared, own = jax.tree.map(lambda stacked: stacked[layer.number], (prefixes, cache))
    grouped = q.reshape(count, kv_heads, -1, head_dim)

    def by_slot(subscripts: str, per_row: jax.Array, per_slot: jax.Array) -> jax.Array:
      return contract(subscripts, per_row[rows.members], per_slot)[rows.slot, :, rows.rank]

    shared_scores = by_slot("swhgd,shpd->shwgp", grouped, shared.keys)
    own_scores = contract("rhgd,rhtd->rhgt", grouped, own.keys)
    in_prefix, in_response = jnp.arange(shared.keys.shape[2]), jnp.arange(own.keys.shape[2])
    length, prefix_length = rows.length[:, None], rows.prefix_length[:, None]
    distance = jnp.concatenate([prefix_length + length - in_prefix, length - in_response], axis=1)
    written = jnp.concatenate([in_prefix < prefix_length, in_response <= length], axis=1)
    scores = jnp.concatenate([shared_scores, own_scores], axis=-1)
    scores = jnp.where((written & (distance < layer.window))[:, None, None], scores, MASKED)
    on_shared, on_own = jnp.split(jax.nn.softmax(scores), [len(in_prefix)], axis=-1)
    out = by_slot("swhgp,shpd->shwgd", on_shared, shared.values)
    out += contract("rhgt,rhtd->rhgd", on_own, own.values)
    return out.reshape(q.shape).astype(q.dtype), cache

  return attend
