import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl_lm import objectives
from rl_lm.objectives import k1, k2, k3
from tests.objectives.packing import pack


def expectation(policy, reference, sampler, transform, **options):
  """Returns the objective's expected KL term and its gradient with respect to the logits."""
  logs = dict(logprob=policy, reference_logprob=reference, sampler_logprob=sampler)
  stats, batch = pack([{name: np.log(p) for name, p in logs.items()} | dict(advantage=0.0)])
  batch = batch._replace(weight=np.exp(batch.columns["sampler_logprob"]))
  objective = objectives.policy_objective(ratio_to="sampler", kl_coefficient=1, **options)

  def loss(logits):
    logprob = jnp.asarray(stats.logprob).at[batch.mask].set(jax.nn.log_softmax(logits))
    return objective.loss(stats._replace(logprob=logprob), batch, objective.coefficients)[0]

  return transform(jax.value_and_grad(loss))(np.log(policy))


def test_worked_values(transform):
  values = [transform(k)(jnp.log(2.0)) for k in (k1, k2, k3)]
  assert_allclose(values, [0.6931, 0.2402, 0.1931], atol=5e-5)


def test_k2_is_symmetric_in_the_ratio_and_k3_is_not(transform):
  d = -np.log([2, 0.5])
  assert_allclose(transform(k2)(d), [0.240227, 0.240227], atol=1e-6)
  assert_allclose(transform(k3)(d), [0.306853, 0.193147], atol=1e-6)


@pytest.mark.parametrize(
  "name, value, gradient",
  [
    ("k1", 0.2180, [0, 0, 0]),
    ("k2", 0.2091, [0.2376, -0.0107, -0.2269]),
    ("k3", 0.2180, [0.25, 0.05, -0.3]),
    ("weighted_k3", 0.2180, [0.2376, -0.0107, -0.2269]),
  ],
)
def test_expected_value_and_gradient(name, value, gradient, transform):
  policy = [0.5, 0.3, 0.2]
  result = expectation(policy, [0.25, 0.25, 0.5], policy, transform, kl_estimator=name)
  assert_allclose(np.append(*result), [value, *gradient], atol=5e-5)


@pytest.mark.parametrize("ratio", [objectives.token_ratio, objectives.gspo_ratio])
@pytest.mark.parametrize("sampler", [[0.8, 0.2], [0.3, 0.7]])
def test_the_default_has_the_gradient_of_the_kl_whoever_sampled(sampler, ratio):
  value, gradient = expectation([0.8, 0.2], [0.5, 0.5], sampler, lambda f: f, ratio=ratio)
  assert_allclose([value, gradient[0]], [0.1927, 0.2218], atol=5e-5)


def test_plain_k3_has_the_gradient_of_the_opposite_kl():
  _, gradient = expectation([0.8, 0.2], [0.5, 0.5], [0.8, 0.2], lambda f: f, kl_estimator="k3")
  assert_allclose(gradient[0], 0.3, atol=1e-6)


def test_the_default_keeps_its_gradient_far_below_the_reference():
  assert jax.grad(objectives.weighted_k3)(jnp.float32(-30), jnp.float32(1)) == -30


def test_the_logged_kl_is_k3():
  stats, batch = pack([dict(logprob=np.log([0.5, 0.25]), reference_logprob=np.log([0.25, 0.5]))])
  objective = objectives.policy_objective(kl_coefficient=0.01)
  _, metrics = objective.loss(stats, batch, objective.coefficients)
  assert_allclose(metrics["kl"], (0.193147 + 0.306853, 2), atol=1e-6)
