"""The sampler's device programs: prefill and decode.

There are two caches. A prompt's keys and values lie once in a slot of the prefix cache. Each row
of the decode batch points at a slot, and keeps only its response's in the row cache. On a mesh,
both are cut by slots or rows and by heads, and only queries and their results travel.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rl_lm import mesh as meshes
from rl_lm.model.attention import MASKED, Attention
from rl_lm.model.decoder import Attend, Decoder, Layer
from rl_lm.model.products import contract, project_few
from rl_lm.sampling.logits import (
  SamplingParams,
  by_vocabulary,
  draw,
  pick,
  sampling_logprobs,
  top_tokens,
)
from rl_lm.types import NO_ID, Array, Layout, PyTree


class Cache(NamedTuple):
  """Keys and values, each of shape [layers, slots or rows, kv_heads, length, head_dim]."""

  keys: jax.Array
  values: jax.Array


CACHE_AXES = (None, meshes.ROWS, "tensor")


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
  top_tokens: jax.Array | None = None
  top_probs: jax.Array | None = None


def prefill(
  decoder: Decoder,
  attention: Attention,
  params: PyTree,
  prefixes: Cache,
  tokens: jax.Array,
  slots: jax.Array,
  media: Mapping[str, jax.Array] | None = None,
) -> Cache:
  """Writes the keys and values of `tokens` [N, P], padded on the right, into `slots` [N]."""
  mesh = meshes.mesh_of(prefixes.keys)
  positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
  causal = attention(Layout(jnp.full_like(tokens, NO_ID), jnp.zeros_like(tokens), positions))

  def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, layer: Layer, cache: Cache
  ) -> tuple[jax.Array, Cache]:
    def write(old: jax.Array, new: jax.Array) -> jax.Array:
      new = meshes.constrain(mesh, new.swapaxes(1, 2), None, "tensor")
      return meshes.constrain(mesh, old.at[layer.number, slots].set(new), *CACHE_AXES)

    return causal(q, k, v, layer, jax.tree.map(write, cache, Cache(k, v)))

  return decoder.forward(params, tokens, positions, attend, prefixes, media).cache


def decode(
  decoder: Decoder,
  sampling: SamplingParams,
  params: PyTree,
  prefixes: Cache,
  cache: Cache,
  rows: RowInputs,
) -> tuple[Cache, Drawn, jax.Array]:
  """Decodes until K steps are done or enough rows have ended. Also returns the steps taken.

  A guide's weights are `params["guide"]`.
  """
  steps, count = rows.forced.shape
  head = meshes.constrain(meshes.mesh_of(cache.keys), decoder.head(params), "tensor")

  def unfinished(state: PyTree) -> jax.Array:
    i, rows, _, _ = state
    return (i < steps) & (rows.live.sum() > rows.pause_at)

  def step(state: PyTree) -> PyTree:
    i, rows, cache, drawn = state
    positions = (rows.prefix_length + rows.length)[:, None]
    attend = _cached_attention(prefixes, rows)
    hidden, cache, _ = decoder.forward(params, rows.token[:, None], positions, attend, cache)
    logits = by_vocabulary(project_few(head, hidden[:, 0]))
    if sampling.guide:
      logits = by_vocabulary(sampling.guide.apply(params["guide"], logits, hidden[:, 0]))
    for process in sampling.processors:
      logits = process(logits, rows.token, rows.length)
    logprobs = by_vocabulary(sampling_logprobs(logits, sampling))
    probs = jnp.exp(logprobs)
    free = rows.forced[i] == NO_ID
    token = jnp.where(free, draw(probs, rows.uniforms[i]), rows.forced[i])
    new = Drawn(
      token,
      pick(logprobs, token),
      -jnp.sum(probs * jnp.where(probs > 0, logprobs, 0), axis=-1),
      hidden[:, 0] if sampling.keep_hidden else None,
      *(top_tokens(logits, sampling.keep_top) if sampling.keep_top else ()),
    )
    length = rows.length + rows.live
    stopped = free & jnp.isin(token, jnp.array(sampling.stop_ids, jnp.int32))
    live = rows.live & ~stopped & (length < sampling.max_new_tokens)
    drawn = jax.tree.map(lambda history, value: history.at[i].set(value), drawn, new)
    return i + 1, rows._replace(token=token, length=length, live=live), cache, drawn

  zeros = jnp.zeros((steps, count))
  hidden = jnp.zeros((steps, count, decoder.arch.width), decoder.dtype)
  empty = Drawn(zeros.astype(jnp.int32), zeros, zeros, hidden if sampling.keep_hidden else None)
  if sampling.keep_top:
    top = jnp.zeros((steps, count, sampling.keep_top))
    empty = empty._replace(top_tokens=top.astype(jnp.int32), top_probs=top)
  taken, _, cache, drawn = jax.lax.while_loop(unfinished, step, (jnp.int32(0), rows, cache, empty))
  return cache, drawn, taken


def keep_rows(cache: Cache, kept: jax.Array) -> Cache:
  """Returns the cache of the rows at places `kept`, each of which must stay on its device."""
  mesh = meshes.mesh_of(cache.keys)
  spec = meshes.sharding(mesh, cache.keys.shape, CACHE_AXES).spec

  def on_device(cache: Cache, kept: jax.Array) -> Cache:
    # For all layers at once, a TPU would first copy the cache.
    return jax.lax.map(lambda layer: Cache(*(x[kept % len(x)] for x in layer)), cache)

  return meshes.on_shards(mesh, on_device, (spec, jax.P(spec[1])), spec)(cache, kept)


def _cached_attention(prefixes: Cache, rows: RowInputs) -> Attend:
  """One softmax over a row's prefix and its own tokens, in two parts.

  Queries travel to their prefix's slot and back, so its keys are read once for the whole group.
  """
  mesh = meshes.mesh_of(prefixes.keys)

  def on_prefix(q: jax.Array, layer: Layer) -> jax.Array:
    place = jnp.arange(prefixes.keys.shape[3])
    length, end = (jnp.asarray(x)[rows.members, None] for x in (rows.length, rows.prefix_length))
    seen = (place < end) & (end + length - place < layer.window)
    q = meshes.constrain(mesh, q, None, "tensor")[rows.members]
    q = meshes.constrain(mesh, q, meshes.ROWS, None, "tensor")
    part = _attend_part(q, prefixes, layer, seen)
    part = meshes.constrain(mesh, part, meshes.ROWS, None, "tensor")
    return meshes.constrain(mesh, part, None, None, "tensor")[rows.slot, rows.rank]

  def on_response(
    q: jax.Array, new: Cache, length: jax.Array, layer: Layer, cache: Cache
  ) -> tuple[jax.Array, Cache]:
    # With a slice for the heads, a TPU would copy the whole cache into another layout.
    place = layer.number, *jnp.indices(q.shape[:2], sparse=True), length[:, None]
    cache = jax.tree.map(lambda old, x: old.at[place].set(x), cache, new)
    distance = length[:, None, None] - jnp.arange(cache.keys.shape[3])
    seen = (distance >= 0) & (distance < layer.window)
    return _attend_part(q[:, None], cache, layer, seen)[:, 0], cache

  def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, layer: Layer, cache: Cache
  ) -> tuple[jax.Array, Cache]:
    count, _, kv_heads, head_dim = k.shape
    grouped = q.reshape(count, kv_heads, -1, head_dim)
    stacked = meshes.sharding(mesh, cache.keys.shape, CACHE_AXES).spec
    by_row = jax.P(*stacked[1:])
    specs = by_row, by_row, jax.P(by_row[0]), jax.P(), stacked
    own, cache = meshes.on_shards(mesh, on_response, specs, (by_row, stacked))(
      grouped, Cache(k[:, 0], v[:, 0]), rows.length, layer, cache
    )
    shared = meshes.constrain(mesh, on_prefix(grouped, layer), *by_row)
    share = jax.nn.sigmoid(shared[..., -1:] - own[..., -1:])
    out = share * shared[..., :-1] + (1 - share) * own[..., :-1]
    return out.reshape(q.shape).astype(q.dtype), cache

  return attend


def _attend_part(q: jax.Array, cache: Cache, layer: Layer, seen: jax.Array) -> jax.Array:
  """Attends with `q` [S, W, kv_heads, group, d] to the places `seen` [S, W, length] of S entries.

  The result has one more number at its end: the log of the softmax's denominator.
  """
  scores = contract("swhgd,shpd->shwgp", q, cache.keys[layer.number])
  scores = jnp.where(seen[:, None, :, None], scores, MASKED)
  peak = scores.max(-1, keepdims=True)
  weights = jnp.exp(scores - peak)
  mass = weights.sum(-1, keepdims=True)
  out = contract("shwgp,shpd->shwgd", weights, cache.values[layer.number]) / mass
  return jnp.concatenate([out, peak + jnp.log(mass)], axis=-1).swapaxes(1, 2)
