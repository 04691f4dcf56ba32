"""Log-probs, entropies and divergences from hidden states, without ever holding all logits.

Logits exist for one chunk of positions at a time, and the backward pass makes them again. Both
loops end at the last scored position, so prompts and padding, which lie after it, cost nothing.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rl_lm.model.attention import packed_attention
from rl_lm.model.decoder import Decoder, Forward, contract
from rl_lm.types import Batch, PyTree, TokenStats

CHUNK = 128


class Readout(NamedTuple):
  """A distribution per position, as hidden states [R, L, width] and a head [vocab, width]."""

  hidden: jax.Array
  head: jax.Array


def batch_stats(
  decoder: Decoder,
  params: PyTree,
  batch: Batch,
  temperature: float,
  sampler_head: jax.Array | None = None,
) -> tuple[TokenStats, Forward]:
  """Runs the model on a batch. With the sampler's head, also compares the two distributions."""
  out = decoder.forward(params, batch.inputs, batch.layout.position, packed_attention(batch.layout))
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
  chunk: int,
) -> TokenStats:
  """Returns the stats of `targets` [R, L], valid where `mask` is set. `chunk` must divide L."""
  return _forward(policy, sampler, targets, mask, temperature, chunk)[0]


def _logits(readout: Readout, start: jax.Array, temperature: float, chunk: int) -> jax.Array:
  hidden = jax.lax.dynamic_slice_in_dim(readout.hidden, start, chunk, axis=1)
  return contract("rld,vd->rlv", hidden, readout.head) / temperature


def _chunks_in_use(mask: jax.Array, chunk: int) -> jax.Array:
  assert mask.shape[1] % chunk == 0, (mask.shape, chunk)
  return jnp.max(jnp.where(mask.any(0), jnp.arange(mask.shape[1]) // chunk + 1, 0))


def _forward(
  policy: Readout,
  sampler: Readout | None,
  targets: jax.Array,
  mask: jax.Array,
  temperature: float,
  chunk: int,
) -> tuple[TokenStats, PyTree]:
  def fill_chunk(i: jax.Array, results: PyTree) -> PyTree:
    logits = _logits(policy, i * chunk, temperature, chunk)
    peak = logits.max(-1)
    logits -= peak[..., None]
    # The barrier has both sums read one exponential.
    weights = jax.lax.optimization_barrier(jnp.exp(logits))
    mass = weights.sum(-1)
    log_mass = jnp.log(mass)
    wanted = jax.lax.dynamic_slice_in_dim(targets, i * chunk, chunk, axis=1)
    picked = jnp.take_along_axis(logits, wanted[..., None], axis=-1)[..., 0]
    stats = TokenStats(picked - log_mass, log_mass - jnp.sum(weights * logits, axis=-1) / mass)
    if sampler is not None:
      logprobs, probs = logits - log_mass[..., None], weights / mass[..., None]
      sampler_logprobs = jax.nn.log_softmax(_logits(sampler, i * chunk, temperature, chunk))
      sampler_probs = jnp.exp(sampler_logprobs)
      stats = stats._replace(
        sampler_kl=jnp.sum(sampler_probs * (sampler_logprobs - logprobs), axis=-1),
        sampler_tv=jnp.sum(jnp.abs(sampler_probs - probs), axis=-1) / 2,
      )
    put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=i * chunk, axis=1)
    return jax.tree.map(put, results, (stats, peak + log_mass))

  zeros = jnp.zeros(targets.shape)
  empty = TokenStats(*[zeros] * (2 if sampler is None else 4))
  stats, log_mass = jax.lax.fori_loop(0, _chunks_in_use(mask, chunk), fill_chunk, (empty, zeros))
  return stats, (policy, targets, mask, stats.entropy, log_mass)


def _backward(temperature: float, chunk: int, saved: PyTree, d_stats: TokenStats) -> PyTree:
  policy, targets, mask, entropy, log_mass = saved
  d_logprob, d_entropy = jnp.where(mask, d_stats.logprob, 0), jnp.where(mask, d_stats.entropy, 0)

  def add_chunk(i: jax.Array, gradients: Readout) -> Readout:
    def part(x: jax.Array) -> jax.Array:
      return jax.lax.dynamic_slice_in_dim(jnp.atleast_3d(x), i * chunk, chunk, axis=1)

    logprobs = _logits(policy, i * chunk, temperature, chunk) - part(log_mass)
    probs = jnp.exp(logprobs)
    is_target = part(targets) == jnp.arange(logprobs.shape[-1])
    # By logit v: d logprob = [v is the target] - p_v, and d entropy = -p_v (log p_v + entropy).
    d_logits = part(d_logprob) * (is_target - probs)
    d_logits = (d_logits - part(d_entropy) * probs * (logprobs + part(entropy))) / temperature
    d_hidden = contract("rlv,vd->rld", d_logits, policy.head)
    return Readout(
      jax.lax.dynamic_update_slice_in_dim(gradients.hidden, d_hidden, i * chunk, axis=1),
      gradients.head + contract("rlv,rld->vd", d_logits, part(policy.hidden)),
    )

  zeros = Readout(jnp.zeros(policy.hidden.shape), jnp.zeros(policy.head.shape))
  gradients = jax.lax.fori_loop(0, _chunks_in_use(mask, chunk), add_chunk, zeros)
  return jax.tree.map(lambda d, x: d.astype(x.dtype), gradients, policy), None, None, None


token_stats.defvjp(_forward, _backward)
