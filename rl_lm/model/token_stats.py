"""Log-probs, entropies and divergences from hidden states, without ever holding all logits.

Logits exist for one chunk of positions at a time, and the backward pass makes them again. Both
loops end at the last scored position, so prompts and padding, which lie after it, cost nothing.
On a mesh, each device has the logits of its own rows and its own part of the vocabulary.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rl_lm import mesh as meshes
from rl_lm.model.attention import Attention
from rl_lm.model.decoder import Decoder, Forward
from rl_lm.model.products import contract
from rl_lm.types import Batch, Heads, PyTree, TokenStats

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
  heads: Heads | None = None,
) -> tuple[TokenStats, Forward]:
  """Runs the model on a batch. With the sampler's head, also compares the two distributions.

  The weights of `heads` are `params["heads"]`.
  """
  attend = attention(batch.layout)
  out = decoder.forward(params, batch.inputs, batch.layout.position, attend, None, batch.media)
  sampler = None
  if sampler_head is not None:
    sampler = Readout(jnp.asarray(batch.columns["sampler_hidden"]), sampler_head)
  policy = Readout(out.hidden, decoder.head(params))
  targets, mask = jnp.asarray(batch.targets), jnp.asarray(batch.mask)
  stats = token_stats(policy, sampler, targets, mask, temperature, min(CHUNK, mask.shape[1]))
  if heads:
    stats = stats._replace(heads=heads.apply(params["heads"], out.hidden, batch))
  return stats, out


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


class _Split(NamedTuple):
  """The mesh axes that cut the rows and the vocabulary. The methods run on one device's logits."""

  mesh: meshes.AnyMesh
  rows: meshes.Axes
  vocab: meshes.Axes

  @classmethod
  def of(cls, readout: Readout) -> "_Split":
    """Leaves whole what does not divide evenly."""
    mesh, sizes = meshes.mesh_of(readout.head), [len(x) for x in readout]
    axes = meshes.sharding(mesh, sizes, [meshes.ROWS, "tensor"]).spec
    return cls(mesh, *(axis if meshes.device_count(mesh, axis) > 1 else None for axis in axes))

  @property
  def specs(self) -> tuple[jax.P, PyTree]:
    """Those of a value for each position, and of a `Readout`."""
    return jax.P(self.rows), Readout(jax.P(self.rows), jax.P(self.vocab))  # type: ignore[arg-type]

  def total(self, x: jax.Array) -> jax.Array:
    """The sum over the whole vocabulary, shape [N, 1]."""
    return jax.lax.psum(x.sum(-1, keepdims=True), self.vocab or ())

  def peak(self, x: jax.Array) -> jax.Array:
    """The maximum over the whole vocabulary, shape [N, 1]."""
    own = x.max(-1, keepdims=True)
    return jax.lax.pmax(own, self.vocab) if self.vocab else own

  def is_target(self, x: jax.Array, targets: jax.Array) -> jax.Array:
    """Marks the entries of `x` that belong to `targets` [N, 1]."""
    first = jax.lax.axis_index(self.vocab) * x.shape[-1] if self.vocab else 0
    return targets - first == jnp.arange(x.shape[-1])

  def pick(self, x: jax.Array, targets: jax.Array) -> jax.Array:
    """Those entries, shape [N, 1]."""
    if not self.vocab:
      return jnp.take_along_axis(x, targets, axis=-1)
    return self.total(jnp.where(self.is_target(x, targets), x, 0))


def _chunks_in_use(mask: jax.Array, size: int) -> jax.Array:
  assert mask.shape[1] % size == 0, (mask.shape, size)
  return jnp.max(jnp.where(mask.any(0), jnp.arange(mask.shape[1]) // size + 1, 0))


def _forward(
  policy: Readout,
  sampler: Readout | None,
  targets: jax.Array,
  mask: jax.Array,
  temperature: float,
  chunk_size: int,
) -> tuple[TokenStats, PyTree]:
  split, chunks = _Split.of(policy), _chunks_in_use(mask, chunk_size)

  def on_device(
    chunks: jax.Array, targets: jax.Array, policy: Readout, sampler: Readout | None
  ) -> PyTree:
    def fill(number: jax.Array, results: PyTree) -> PyTree:
      chunk = _Chunk(number * chunk_size, chunk_size)
      logits = chunk.logits(policy, temperature)
      peak = split.peak(logits)
      logits -= peak
      # The barrier has every sum read one exponential.
      weights = jax.lax.optimization_barrier(jnp.exp(logits))
      mass = split.total(weights)
      log_mass = jnp.log(mass)
      logprob = split.pick(logits, chunk.read(targets)) - log_mass
      stats = TokenStats(logprob, entropy=log_mass - split.total(weights * logits) / mass)
      if sampler is not None:
        theirs = chunk.logits(sampler, temperature)
        theirs -= split.peak(theirs)
        theirs -= jnp.log(split.total(jnp.exp(theirs)))
        stats = stats._replace(
          sampler_kl=split.total(jnp.exp(theirs) * (theirs - (logits - log_mass))),
          sampler_tv=split.total(jnp.abs(jnp.exp(theirs) - weights / mass)) / 2,
        )
      return jax.tree.map(chunk.write, results, (stats, peak + log_mass))

    zeros = jnp.zeros(targets.shape)
    empty = TokenStats(zeros, zeros) if sampler is None else TokenStats(zeros, zeros, zeros, zeros)
    return jax.lax.fori_loop(0, chunks, fill, (empty, zeros))

  rows, readout = split.specs
  specs = jax.P(), rows, readout, None if sampler is None else readout
  sharded = meshes.on_shards(split.mesh, on_device, specs, rows)
  stats, log_mass = sharded(chunks, targets, policy, sampler)
  return stats, (policy, targets, mask, stats.entropy, log_mass)


def _backward(temperature: float, chunk_size: int, saved: PyTree, d_stats: TokenStats) -> PyTree:
  policy, targets, mask, entropy, log_mass = saved
  split, chunks = _Split.of(policy), _chunks_in_use(mask, chunk_size)
  d_logprob, d_entropy = (jnp.where(mask, d / temperature, 0) for d in d_stats[:2])

  def on_device(chunks: jax.Array, columns: PyTree, policy: Readout) -> Readout:
    def add(number: jax.Array, gradients: Readout) -> Readout:
      chunk = _Chunk(number * chunk_size, chunk_size)
      targets, entropy, log_mass, d_logprob, d_entropy = map(chunk.read, columns)
      logprobs = chunk.logits(policy, temperature) - log_mass
      probs = jnp.exp(logprobs)
      # By logit v: d logprob = [v is the target] - p_v, and d entropy = -p_v (log p_v + entropy).
      d_logits = d_logprob * (split.is_target(probs, targets) - probs)
      d_logits -= d_entropy * probs * (logprobs + entropy)
      return Readout(
        chunk.write(gradients.hidden, contract("nv,vd->nd", d_logits, policy.head)),
        gradients.head + contract("nv,nd->vd", d_logits, chunk.read(policy.hidden)),
      )

    zeros = Readout(jnp.zeros(policy.hidden.shape), jnp.zeros(policy.head.shape))
    hidden, head = jax.lax.fori_loop(0, chunks, add, zeros)
    # Devices add up once, not for every chunk.
    return Readout(jax.lax.psum(hidden, split.vocab or ()), jax.lax.psum(head, split.rows or ()))

  rows, readout = split.specs
  sharded = meshes.on_shards(split.mesh, on_device, (jax.P(), rows, readout), readout)
  gradients = sharded(chunks, (targets, entropy, log_mass, d_logprob, d_entropy), policy)
  return jax.tree.map(lambda d, x: d.astype(x.dtype), gradients, policy), None, None, None


token_stats.defvjp(_forward, _backward)
