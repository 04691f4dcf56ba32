import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl_lm.objectives.token_advantages import Gae, ReinforcePlusPlus, TokenRewards
from rl_lm.types import Score
from tests.helpers import episode

WORKED = episode([1], [1, 1, 1], 1.0, old_value=[0.5, 0.6, 0.2])


def test_gae_whitens_the_advantages_and_not_the_targets():
  [[raw]], [[whitened]] = Gae(whiten=False)([[WORKED]]), Gae()([[WORKED]])
  assert_allclose(raw["advantage"], [0.442, 0.36, 0.8], atol=1e-6)
  assert_allclose(whitened["advantage"], [-0.3932, -0.7436, 1.1368], atol=1e-4)
  for found in (raw, whitened):
    assert_allclose(found["value_target"], [0.942, 0.96, 1], atol=1e-6)


@pytest.mark.parametrize(
  ("options", "expected"),
  [
    (dict(trace_decay=0), [0.1, -0.4, 0.8]),
    (dict(trace_decay=1), [0.5, 0.4, 0.8]),
    (dict(trace_decay=1, discount=0.5), [-0.25, -0.1, 0.8]),
  ],
)
def test_the_trace_runs_from_one_step_errors_to_returns(options, expected):
  [[found]] = Gae(whiten=False, **options)([[WORKED]])
  assert_allclose(found["advantage"], expected, atol=1e-6)


def test_observations_and_unscored_episodes_change_nothing():
  spread = episode([1], [1] * 5, 1.0, old_value=[0.5, np.nan, 0.6, 0.2, np.nan])
  spread = dataclasses.replace(spread, chosen=np.array([1, 0, 1, 1, 0], bool))
  [[found, failed]] = Gae()([[spread, episode([1], [1], None, old_value=9)]])
  assert_allclose(found["advantage"], [-0.3932, 0, -0.7436, 1.1368, 0], atol=1e-4)
  assert failed["advantage"] == failed["value_target"] == 0


def test_the_kl_penalty_and_a_rewards_own_token_values_enter_each_token():
  sampled = episode([1], [1, 1], sampler_logprob=[-1, -2], reference_logprob=[-2, -1.5])
  sampled = dataclasses.replace(sampled, score=Score(1.0, per_token=np.array([0.25, 0])))
  rewards = TokenRewards(kl_coefficient=0.1)
  assert rewards.needs_reference and not TokenRewards().needs_reference
  assert_allclose(rewards([[sampled]])[0][0], [0.15, 1.05], atol=1e-6)
  scored_again = sampled.with_columns(old_logprob=np.array([-2, -1.5]))
  assert_allclose(rewards([[scored_again]])[0][0], [0.25, 1], atol=1e-6)


def test_reinforce_pp_whitens_over_the_batchs_tokens_and_needs_no_groups():
  [[long], [short]] = ReinforcePlusPlus()([[episode([1], [1] * 3, 1.0)], [episode([1], [1], 0.0)]])
  assert_allclose([*long, *short], [0.5, 0.5, 0.5, -1.5], atol=1e-6)


def test_its_baseline_takes_off_each_groups_mean():
  groups = [[episode([1], [1], r) for r in rewards] for rewards in ([1, 0], [11, 10])]
  found = ReinforcePlusPlus(baseline=True)(groups)
  assert_allclose(np.ravel(found), np.array([1, -1, 1, -1]) * 0.75**0.5, atol=1e-6)


@pytest.mark.parametrize("options", [dict(discount=1.5), dict(kl_coefficient=-1)])
def test_impossible_options_are_refused(options):
  with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
    Gae(**options)


def test_with_kl_in_the_reward_a_bandits_best_policy_has_no_advantage_left():
  reference, rewards, beta = np.array([0.5, 0.3, 0.2]), np.array([0.0, 1.0, 0.5]), 0.4
  best = reference * np.exp(rewards / beta)

  def advantages(policy):
    arms = [
      episode([1], [1], reward, sampler_logprob=np.log(p), reference_logprob=np.log(q), old_value=0)
      for reward, p, q in zip(rewards, policy / policy.sum(), reference, strict=True)
    ]
    [found] = Gae(kl_coefficient=beta, whiten=False)([arms])
    return np.ravel([arm["advantage"] for arm in found])

  assert np.ptp(advantages(best)) < 1e-5
  assert_allclose(advantages(reference), rewards, atol=1e-6)
