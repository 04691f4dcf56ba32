"""Log-probs, entropies and divergences from hidden states, without ever holding all logits.

Logits exist for one chunk of positions at a time, and the backward pass makes them again. Both
loops end at the last scored position, so prompts and padding, which lie after it, cost nothing.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rl_lm.model.attention import Attention
from rl_lm.model.decoder import Decoder, Forward
from rl_lm.model.products import contract
from rl_lm.types import Batch, PyTree, TokenStats

CHUNK = 128


class Readout(NamedTuple):
  """A distribution per position, as hidden states [R, L, width] and a head [vocab, width]."""

  hidden: jax.Array
  head: jax.Array


def batch_stats(
  decoder: Decoder,
  attention: Attention,
  params: PyTree,
  batch: Batch,
  temperature: float,
  sampler_head: jax.Array | None = None,
) -> tuple[TokenStats, Forward]:
  """Runs the model on a batch. With the sampler's head, also compares the two distributions."""
  out = decoder.forward(params, batch.inputs, batch.layout.position, attention(batch.layout))
  sampler = None
  if sampler_head is not None:
    sampler = Readout(jnp.asarray(batch.columns["sampler_hidden"]), sampler_head)
  policy = Readout(out.hidden, decoder.head(params))
  targets, mask = jnp.asarray(batch.targets), jnp.asarray(batch.mask)
  return token_stats(policy, sampler, targets, mask, temperature, min(CHUNK, mask.shape[1])), out


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def token_stats(
  policy: Readout,
  sampler: Readout | None,
  targets: jax.Array,
  mask: jax.Array,
  temperature: float,
  chunk_size: int,
) -> TokenStats:
  """Returns the stats of `targets` [R, L], valid under `mask`. `chunk_size` must divide L."""
  return _forward(policy, sampler, targets, mask, temperature, chunk_size)[0]


class _Chunk(NamedTuple):
  """Positions [start, start + size) of every row, as one flat axis of N tokens.

  XLA's CPU reductions are several times slower with a leading axis of length 1.
  """

  start: jax.Array
  size: int

  def read(self, x: jax.Array) -> jax.Array:
    """From [R, L] to [N, 1], or from [R, L, D] to [N, D]."""
    part = jax.lax.dynamic_slice_in_dim(x, self.start, self.size, axis=1)
    return part.reshape(len(x) * self.size, -1)

  def write(self, x: jax.Array, part: jax.Array) -> jax.Array:
    """The inverse of `read`."""
    part = part.reshape(len(x), self.size, *x.shape[2:])
    return jax.lax.dynamic_update_slice_in_dim(x, part, self.start, axis=1)

  def logits(self, readout: Readout, temperature: float) -> jax.Array:
    """Shape [N, vocab]."""
    return contract("nd,vd->nv", self.read(readout.hidden), readout.head) / temperature


def _over_chunks(
  mask: jax.Array, size: int, step: Callable[[_Chunk, PyTree], PyTree], start: PyTree
) -> PyTree:
  assert mask.shape[1] % size == 0, (mask.shape, size)
  in_use = jnp.max(jnp.where(mask.any(0), jnp.arange(mask.shape[1]) // size + 1, 0))
  return jax.lax.fori_loop(0, in_use, lambda i, so_far: step(_Chunk(i * size, size), so_far), start)


def _forward(
  policy: Readout,
  sampler: Readout | None,
  targets: jax.Array,
  mask: jax.Array,
  temperature: float,
  chunk_size: int,
) -> tuple[TokenStats, PyTree]:
  total = functools.partial(jnp.sum, axis=-1, keepdims=True)

  def fill(chunk: _Chunk, results: PyTree) -> PyTree:
    logits = chunk.logits(policy, temperature)
    peak = logits.max(-1, keepdims=True)
    logits -= peak
    # The barrier has every sum read one exponential.
    weights = jax.lax.optimization_barrier(jnp.exp(logits))
    mass = total(weights)
    log_mass = jnp.log(mass)
    logprob = jnp.take_along_axis(logits, chunk.read(targets), axis=-1) - log_mass
    stats = TokenStats(logprob, entropy=log_mass - total(weights * logits) / mass)
    if sampler is not None:
      sampler_logprobs = jax.nn.log_softmax(chunk.logits(sampler, temperature))
      sampler_probs = jnp.exp(sampler_logprobs)
      stats = stats._replace(
        sampler_kl=total(sampler_probs * (sampler_logprobs - (logits - log_mass))),
        sampler_tv=total(jnp.abs(sampler_probs - weights / mass)) / 2,
      )
    return jax.tree.map(chunk.write, results, (stats, peak + log_mass))

  zeros = jnp.zeros(targets.shape)
  empty = TokenStats(*[zeros] * (2 if sampler is None else 4))
  stats, log_mass = _over_chunks(mask, chunk_size, fill, (empty, zeros))
  return stats, (policy, targets, mask, stats.entropy, log_mass)


def _backward(temperature: float, chunk_size: int, saved: PyTree, d_stats: TokenStats) -> PyTree:
  policy, targets, mask, entropy, log_mass = saved
  d_logprob, d_entropy = (jnp.where(mask, d / temperature, 0) for d in d_stats[:2])

  def add(chunk: _Chunk, gradients: Readout) -> Readout:
    logprobs = chunk.logits(policy, temperature) - chunk.read(log_mass)
    probs = jnp.exp(logprobs)
    is_target = chunk.read(targets) == jnp.arange(logprobs.shape[-1])
    # By logit v: d logprob = [v is the target] - p_v, and d entropy = -p_v (log p_v + entropy).
    d_logits = chunk.read(d_logprob) * (is_target - probs)
    d_logits -= chunk.read(d_entropy) * probs * (logprobs + chunk.read(entropy))
    return Readout(
      chunk.write(gradients.hidden, contract("nv,vd->nd", d_logits, policy.head)),
      gradients.head + contract("nv,nd->vd", d_logits, chunk.read(policy.hidden)),
    )

  zeros = Readout(jnp.zeros(policy.hidden.shape), jnp.zeros(policy.head.shape))
  gradients = _over_chunks(mask, chunk_size, add, zeros)
  return jax.tree.map(lambda d, x: d.astype(x.dtype), gradients, policy), None, None, None


token_stats.defvjp(_forward, _backward)
