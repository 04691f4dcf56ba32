"""The SVD that ISO starts from, by a short cut where that is as accurate."""

from typing import TypeAlias

import jax
import jax.numpy as jnp

from rl_lm.optim.batching import in_batches
from rl_lm.optim.retraction import matmul, retract

Factors: TypeAlias = tuple[jax.Array, jax.Array, jax.Array]

# The short cut's rounding error grows with the largest singular value over the smallest.
_WORST_CONDITION = 50


def quick_svd(stack: jax.Array) -> Factors:
  """Returns U [B, m, q], sigma [B, q] and V [B, n, q] of a stack [B, m, n], with q = min(m, n).

  An oblong matrix is seldom near singular, and then the eigenvectors of its small Gram matrix give
  its SVD in half the time.
  """
  _, m, n = stack.shape
  if n >= 2 * m:
    v, sigma, u = quick_svd(stack.mT)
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
