"""Estimates of KL(p || q) from one token drawn from p, elementwise in d = log p - log q.

An estimate's value and its gradient are separate matters: differentiating it leaves out that the
distribution of the token also depends on p.
"""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp

from rl_lm.objectives.ratios import MAX_LOG_RATIO


def k1(d: jax.Array) -> jax.Array:
  """Returns d. Its value is unbiased but noisy, and its expected gradient is 0."""
  return d


def k2(d: jax.Array) -> jax.Array:
  """Returns d^2 / 2. Its value is biased; on-policy, its expected gradient is KL(p || q)'s."""
  return d**2 / 2


def k3(d: jax.Array) -> jax.Array:
  """Returns exp(-d) + d - 1. Its value is unbiased, but its expected gradient is KL(q || p)'s."""
  d = jnp.maximum(d, -MAX_LOG_RATIO)
  return jnp.expm1(-d) + d


def weighted_k3(d: jax.Array, ratio: jax.Array) -> jax.Array:
  """Returns ratio * k3(d), with gradient ratio * d * grad(d). Both are unbiased for KL(p || q).

  Args:
    d: log p - log q.
    ratio: p over the probability with which the token was drawn; 1 on-policy.
  """
  chex.assert_equal_shape([d, ratio])
  # Differentiating the product gives this gradient too, but as a difference of two exp(-d) terms,
  # which float32 cannot resolve once p is far below q.
  value, slope, constant_d = jax.lax.stop_gradient((ratio * k3(d), ratio * d, d))
  return value + slope * (d - constant_d)


# (log pi - log pi_reference, token ratio) -> penalty.
KL_ESTIMATORS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
  "weighted_k3": weighted_k3,
  "k1": lambda d, ratio: k1(d),
  "k2": lambda d, ratio: k2(d),
  "k3": lambda d, ratio: k3(d),
}
