"""Losses on pairs of responses. Arguments and results have one value per pair, shape [B]."""

import chex
import jax


def bradley_terry_loss(
  chosen: jax.Array, rejected: jax.Array, probability: jax.Array | float = 1.0
) -> jax.Array:
  """Returns -p * log sigmoid(gap) - (1 - p) * log sigmoid(-gap), for gap = chosen - rejected.

  Args:
    chosen: The preferred response's score.
    rejected: The other one's.
    probability: p, the chance that the label is right, such as a judge's soft verdict.
  """
  chex.assert_equal_shape([chosen, rejected])
  gap = chosen - rejected
  return probability * jax.nn.softplus(-gap) + (1 - probability) * jax.nn.softplus(gap)


def dpo_loss(
  chosen: jax.Array, rejected: jax.Array, beta: float = 0.1, label_smoothing: float = 0.0
) -> jax.Array:
  """Returns DPO's -log sigmoid(beta * (chosen - rejected)).

  Args:
    chosen: log pi - log pi_reference, summed over the preferred response.
    rejected: The same for the other response.
    beta: The strength of the implied KL penalty.
    label_smoothing: The chance that a label is flipped.
  """
  return bradley_terry_loss(beta * chosen, beta * rejected, 1 - label_smoothing)


def ipo_loss(chosen: jax.Array, rejected: jax.Array, beta: float = 0.1) -> jax.Array:
  """Returns IPO's (chosen - rejected - 1 / (2 * beta))^2 (arXiv 2310.12036).

  The arguments are those of `dpo_loss`. To match TRL, first divide each by its response's length.
  """
  chex.assert_equal_shape([chosen, rejected])
  return (chosen - rejected - 1 / (2 * beta)) ** 2
