"""Advantages and the policy objective together, on problems whose optimum is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl_lm import objectives
from rl_lm.types import Batch, Layout, TokenStats


def logit_gradient(objective):
  """Returns the loss's gradient for a table of logits [R, actions] and one-token episodes."""

  def loss(logits, actions, weight, advantage, columns):
    logprob = jnp.take_along_axis(jax.nn.log_softmax(logits), actions, axis=1)
    layout = Layout(*[jnp.arange(actions.size).reshape(actions.shape)] * 3)
    columns = {"sampler_logprob": logprob} | columns
    batch = Batch(actions, actions, layout, actions >= 0, weight, advantage, columns)
    return objective.loss(TokenStats(logprob, logprob), batch, objective.coefficients)[0]

  return jax.jit(jax.grad(loss))


def softmax(logits):
  return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)


def test_dr_grpo_learns_to_answer_only_above_the_break_even_rate():
  success = np.array([0.2, 0.55, 0.75, 0.92, 0.99])
  gradient = logit_gradient(objectives.policy_objective())
  rng = np.random.default_rng(0)
  weight = np.full((5, 16), 1 / 16)
  for penalty in (1, 2, 5):
    logits = np.zeros((5, 2))  # Abstain, answer.
    for _ in range(800):
      answered = rng.random((5, 16)) < softmax(logits)[:, 1:]
      rewards = answered * np.where(rng.random((5, 16)) < success[:, None], 1, -penalty)
      advantage = np.stack([objectives.dr_grpo(group) for group in rewards])
      logits -= 0.25 * np.asarray(gradient(logits, answered.astype(int), weight, advantage, {}))
    assert_allclose(softmax(logits)[:, 1], success > penalty / (1 + penalty), atol=0.1)


@pytest.mark.parametrize("place", ["reward", "weighted_k3", "k3"])
def test_the_fixed_point_under_a_kl_penalty(place):
  """Weighting each action by its probability gives the exact expected gradient."""
  reference, rewards, beta = np.array([[0.25, 0.25, 0.5]]), np.array([[1, 0.5, 0]]), 0.5
  options = {} if place == "reward" else dict(kl_coefficient=beta, kl_estimator=place)
  gradient = logit_gradient(objectives.policy_objective(**options))
  logits, columns = np.zeros((1, 3)), {"reference_logprob": np.log(reference)}
  for _ in range(200):
    policy = softmax(logits)
    penalty = beta * objectives.k1(np.log(policy / reference)) if place == "reward" else 0
    logits -= np.asarray(gradient(logits, np.arange(3)[None], policy, rewards - penalty, columns))
  error = np.abs(softmax(logits) - softmax(np.log(reference) + rewards / beta)).max()
  assert error > 0.01 if place == "k3" else error < 1e-4
