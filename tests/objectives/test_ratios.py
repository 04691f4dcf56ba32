import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from rl_lm import objectives
from tests.objectives.packing import differentiate, pack


def test_gspo_has_the_value_and_gradient_of_the_geometric_mean(transform):
  episode = dict(logprob=np.array([0.1, -0.2, 0.4]) - 1, old_logprob=-1.0)
  stats, batch = pack([episode], "sequence_mean")
  objective = objectives.policy_objective(ratio=objectives.gspo_ratio)
  loss, _, gradient = transform(differentiate(objective))(stats, batch)
  assert_allclose(loss, -1.1052, atol=5e-5)
  assert_allclose(gradient.logprob[batch.mask], -1.1052 / 3, atol=5e-5)


def test_truncated_importance_weights(transform):
  weights = transform(objectives.truncated_importance_weights)
  log_weight = jnp.array([0.1, 1, -0.5])
  assert_allclose(weights(log_weight), [1.1052, 2, 0.6065], atol=5e-5)
  assert_allclose(weights(log_weight.sum()), 1.8221, atol=5e-5)
  assert_array_equal(jax.vmap(jax.grad(weights))(jnp.array([0.1, 1, 200])), 0)
