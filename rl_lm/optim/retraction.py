"""Returns a frame to orthonormal columns after a step: polar(X) = X (X^T X)^(-1/2)."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from rl_lm.optim.batching import batch_shape

# A step is some tens of float32 ulps, which TF32 or bfloat16 passes would round away.
matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)

_TOLERANCE_ULPS = 64
# Newton-Schulz is sure to converge while |X^T X - I| < 1. The rest is slack for the estimate.
_REACH = 0.8
# More iterations than any frame within reach needs, even in float64.
_PATIENCE = 10
# An iteration multiplies a small singular value by 1.5, so these lift one of 1e-9 to 1.
_FROM_ANYWHERE = 60


class Report(NamedTuple):
  """How a retraction went. Each field has one entry per frame, shape [*layers].

  Attributes:
    error: Estimate of the spectral norm of X^T X - I for the result, rounding apart.
    iterations: Gram matrices computed.
    fallbacks: SVDs computed.
  """

  error: jax.Array
  iterations: jax.Array
  fallbacks: jax.Array


def polar(x: jax.Array) -> jax.Array:
  """Returns the nearest matrix with orthonormal columns, U V^T. Shape [m, q]."""
  # For a TPU, an SVD of a large matrix is very slow to compile, even if it never runs.
  return jax.lax.platform_dependent(x, tpu=polar_by_products, default=_polar_by_svd)


def polar_by_products(x: jax.Array) -> jax.Array:
  """`polar` of a matrix of full rank. Shrunk to norm 1, any is within Newton-Schulz's reach."""

  def iterate(_: int, x: jax.Array) -> jax.Array:
    return 1.5 * x - matmul(x, matmul(x.T, x)) / 2

  return jax.lax.fori_loop(0, _FROM_ANYWHERE, iterate, x / jnp.linalg.norm(x))


def _polar_by_svd(x: jax.Array) -> jax.Array:
  u, _, vt = jnp.linalg.svd(x, full_matrices=False)
  return matmul(u, vt)


@jax.jit
def retract(frames: jax.Array) -> tuple[jax.Array, Report]:
  """Computes polar(X) by Newton-Schulz, or by SVD where X is too far from orthonormal.

  With D = X^T X - I, an iteration X <- X - X D / 2 leaves the defect -3 D^2 / 4 + D^3 / 4. So the
  error after an iteration is known without another Gram matrix, and a small step costs one Gram
  matrix and one product. Each frame stops once that error is below 64 ulps.

  Args:
    frames: Shape [*layers, m, q] with m >= q. A frame that is not finite stays so.
  """
  layers, shape = frames.shape[:-2], frames.shape[-2:]
  chex.assert_scalar_in(shape[1], 1, shape[0])

  # The stack is overwritten in place.
  def retract_batch(stack: jax.Array, i: jax.Array) -> tuple[jax.Array, Report]:
    batch, report = _retract_together(stack[i])
    return stack.at[i].set(batch), report

  stack = frames.reshape(-1, *batch_shape(frames.reshape(-1, *shape)), *shape)
  stack, report = jax.lax.scan(retract_batch, stack, jnp.arange(len(stack)))
  return stack.reshape(frames.shape), jax.tree.map(lambda x: x.reshape(layers), report)


def _retract_together(frames: jax.Array) -> tuple[jax.Array, Report]:
  """Takes one frame or a batch. A frame that is done stands still while the others go on."""
  *batch, _, q = frames.shape
  tolerance = _TOLERANCE_ULPS * jnp.finfo(frames.dtype).eps

  def unfinished(last: Report) -> jax.Array:
    return (last.error > tolerance) & (last.iterations < 2 * _PATIENCE)

  def iterate(carry: tuple[jax.Array, Report]) -> tuple[jax.Array, Report]:
    x, last = carry
    active = unfinished(last)
    defect = matmul(x.mT, x) - jnp.broadcast_to(jnp.eye(q, dtype=x.dtype), (*batch, q, q))
    size = jnp.vectorize(_spectral_norm, signature="(q,q)->()")(defect)
    use_svd = active & ((size > _REACH) | (last.iterations == _PATIENCE))
    half = jnp.where((active & ~use_svd)[..., None, None], defect / 2, 0)
    x = _polar_where(use_svd, x - matmul(x, half))
    # After an SVD this is still large, so the next turn measures the result and polishes it.
    error = jnp.where(active, size**2 * (3 + size) / 4, last.error)
    return x, Report(error, last.iterations + active, last.fallbacks + use_svd)

  # Made from the frames so that, under `shard_map`, they vary over the same axes.
  zeros = jnp.zeros_like(frames, jnp.int32, shape=batch)
  start = Report(jnp.full_like(frames, jnp.inf, shape=batch), zeros, zeros)
  return jax.lax.while_loop(lambda carry: unfinished(carry[1]).any(), iterate, (frames, start))


def _polar_where(chosen: jax.Array, frames: jax.Array) -> jax.Array:
  """Not `vmap`, under which every frame would pay for the SVD."""

  def one_by_one(frames: jax.Array) -> jax.Array:
    return jax.lax.map(lambda pair: _polar_where(*pair), (chosen, frames))

  return jax.lax.cond(chosen.any(), one_by_one if chosen.ndim else polar, lambda x: x, frames)


def _spectral_norm(a: jax.Array) -> jax.Array:
  """Estimates the spectral norm of a symmetric [q, q] matrix, erring on the high side.

  For a Gaussian z, the mean of |A^4 z|^2 is the sum of the eigenvalues' 8th powers. Its 8th root is
  at most q^(1/8) times too high, where the Frobenius norm's q^(1/2) would cost extra iterations.
  """
  probes = np.random.default_rng(0).standard_normal((len(a), 8))
  z = jnp.asarray(probes, a.dtype)
  # The largest row sum is a sure upper bound, and dividing by it keeps the powers in range.
  bound = jnp.maximum(jnp.abs(a).sum(axis=1).max(), jnp.finfo(a.dtype).eps)
  for _ in range(4):
    z = matmul(a, z) / bound
  return bound * jnp.minimum(jnp.mean(jnp.sum(z**2, axis=0)) ** (1 / 8), 1)
