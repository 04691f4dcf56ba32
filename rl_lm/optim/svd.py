"""The SVD that ISO starts from, by a short cut where that is as accurate."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rl_lm.optim.batching import in_batches
from rl_lm.optim.retraction import matmul, retract

Factors: TypeAlias = tuple[jax.Array, jax.Array, jax.Array]

# The short cut's rounding error grows with the largest singular value over the smallest.
_WORST_CONDITION = 50


def quick_svd(stack: jax.Array) -> Factors:
  """Returns U [B, m, q], sigma [B, q] and V [B, n, q] of a stack [B, m, n], with q = min(m, n)."""
  # For a TPU, an SVD of a large matrix is very slow to compile.
  return jax.lax.platform_dependent(stack, tpu=svd_on_host, default=_svd_on_device)


def svd_on_host(stack: jax.Array) -> Factors:
  """`quick_svd` by the LAPACK of each device's own host."""

  def factor(x: np.ndarray) -> tuple[np.ndarray, ...]:
    u, sigma, vt = np.linalg.svd(np.asarray(x), full_matrices=False)
    return u, sigma[None], vt.T  # For a TPU, JAX fails on results of different ranks.

  def for_one(x: jax.Array) -> Factors:
    (m, n), q = x.shape, min(x.shape)
    shapes = tuple(jax.ShapeDtypeStruct(shape, x.dtype) for shape in [(m, q), (1, q), (n, q)])
    u, sigma, v = jax.pure_callback(factor, shapes, x, vmap_method="sequential")
    # Under `shard_map`, the zeros tell JAX that the factors vary as `x` does.
    return jax.tree.map(lambda part: part + jnp.zeros_like(x, shape=()), (u, sigma[0], v))

  return jax.lax.map(for_one, stack)


def _svd_on_device(stack: jax.Array) -> Factors:
  """Takes the short cut for an oblong matrix, which is seldom near singular.

  The eigenvectors of its small Gram matrix then give its SVD in half the time.
  """
  _, m, n = stack.shape
  if n >= 2 * m:
    v, sigma, u = _svd_on_device(stack.mT)
    return u, sigma, v
  return jax.lax.map(_oblong_svd, stack) if m >= 2 * n else in_batches(_plain_svd, stack)


def _plain_svd(x: jax.Array) -> Factors:
  u, sigma, vt = jnp.linalg.svd(x, full_matrices=False)
  return u, sigma, vt.T


def _oblong_svd(x: jax.Array) -> Factors:
  squares, ascending = jnp.linalg.eigh(matmul(x.T, x))

  def from_eigenvectors(x: jax.Array) -> Factors:
    v = ascending[:, ::-1]
    scaled = matmul(x, v)
    sigma = jnp.linalg.norm(scaled, axis=0)
    return retract(scaled / sigma[None])[0], sigma, v

  well_conditioned = squares[0] * _WORST_CONDITION**2 > squares[-1]
  return jax.lax.cond(well_conditioned, from_eigenvectors, _plain_svd, x)
