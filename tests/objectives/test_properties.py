"""What must hold on any input, tried on seeded random ones."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl_lm import objectives
from tests.objectives.packing import by_episode, differentiate, pack

DIFFERENTIATE = jax.jit(
  differentiate(objectives.policy_objective(kl_coefficient=1, entropy_coefficient=1))
)
# Of one token, in an episode of `own` trained tokens among `lengths`, under a limit of 5.
WEIGHTS = {
  "token_mean": lambda own, lengths: 1 / sum(lengths),
  "sequence_mean": lambda own, lengths: 1 / own / len(lengths),
  "sequence_sum": lambda own, lengths: 1 / len(lengths),
  "constant": lambda own, lengths: 1 / 5 / len(lengths),
  "constant_sum": lambda own, lengths: 1 / 5,
}


def random_episode(random):
  length = random.integers(1, 6)
  names = "logprob", "old_logprob", "reference_logprob"
  values = {name: -random.exponential(0.3, length) for name in names}
  values |= {"advantage": random.normal(size=length), "entropy": random.random(length)}
  return values | {"mask": (random.random(length) < 0.7) | (np.arange(length) == 0)}


def token_losses(episode, c, shift=0.0):
  """The textbook formula in float64, with every log-prob moved by `shift`."""
  logprob, advantage = episode["logprob"] + shift, episode["advantage"]
  ratio = np.exp(logprob - episode["old_logprob"])
  clipped = np.clip(ratio, 1 - c["clip_low"], 1 + c["clip_high"])
  odds = np.exp(episode["reference_logprob"] - logprob)
  penalty = c["kl"] * ratio * (odds - np.log(odds) - 1) - c["entropy"] * episode["entropy"]
  return (penalty - np.minimum(ratio * advantage, clipped * advantage))[episode["mask"]]


@pytest.mark.parametrize(("seed", "reduction"), list(itertools.product(range(6), WEIGHTS)))
def test_the_loss_and_its_gradient_are_the_textbooks(seed, reduction):
  random = np.random.default_rng(seed)
  episodes = [random_episode(random) for _ in range(random.integers(1, 9))]
  coefficients = {name: random.random() / 2 for name in ("clip_low", "clip_high", "kl", "entropy")}
  stats, batch = pack(episodes, reduction)
  loss, _, gradient = DIFFERENTIATE(stats, batch, coefficients)

  lengths, expected = [episode["mask"].sum() for episode in episodes], 0
  for episode, found in zip(episodes, by_episode(gradient.logprob, batch), strict=True):
    weight = WEIGHTS[reduction](episode["mask"].sum(), lengths)
    below, here, above = (weight * token_losses(episode, coefficients, h) for h in (-1e-7, 0, 1e-7))
    assert_allclose(found, (above - below) / 2e-7, rtol=1e-4, atol=1e-6)
    expected += here.sum()
  assert_allclose(loss, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
  ("estimator", "power"), [(objectives.grpo, 0), (objectives.dr_grpo, 1), (objectives.rloo, 1)]
)
def test_advantages_are_centred_and_follow_the_order_and_scale_of_rewards(seed, estimator, power):
  random = np.random.default_rng(seed)
  rewards = np.r_[-1.0, 1.0, random.normal(size=random.integers(0, 15))]
  found, order, scale = estimator(rewards), random.permutation(len(rewards)), 1 + random.random()
  assert abs(found.sum()) < 1e-9
  assert np.argsort(found).tolist() == np.argsort(rewards).tolist()
  assert_allclose(estimator(rewards[order]), found[order], atol=1e-9)
  assert_allclose(estimator(scale * rewards + random.normal()), scale**power * found, atol=1e-5)
  assert_allclose(estimator(np.r_[rewards, np.nan, np.inf]), [*found, 0, 0], atol=1e-9)
