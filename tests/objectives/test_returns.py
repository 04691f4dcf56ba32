import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl_lm.objectives import gae, reinforce_plus_plus, whiten


def test_gae_and_whitening():
  advantages, targets = gae([0, 0, 1], [0.5, 0.6, 0.2], trace_decay=0.95)
  assert_allclose(advantages, [0.442, 0.36, 0.8])
  assert_allclose(targets, [0.942, 0.96, 1])
  assert_allclose(whiten([advantages])[0], [-0.3932, -0.7436, 1.1368], atol=5e-5)


def test_gae_runs_from_one_step_td_to_the_discounted_return():
  rewards, values = [0, 0, 1], [0.5, 0.6, 0.2]
  assert_allclose(gae(rewards, values, discount=0.5, trace_decay=0)[1], [0.3, 0.1, 1])
  assert_allclose(gae(rewards, values, discount=0.5, trace_decay=1)[1], [0.25, 0.5, 1])


def test_gae_needs_a_value_for_each_reward():
  with pytest.raises(ValueError, match="shape"):
    gae([0, 0, 1], [0.5])


def test_reinforce_plus_plus():
  first, second = reinforce_plus_plus([np.array([0, 0, 1]), np.array([0])])
  assert_allclose(np.append(first, second), [0.5, 0.5, 0.5, -1.5], atol=1e-6)


@pytest.mark.parametrize("length", [0, 1, 3])
def test_whitening_a_constant_gives_exactly_zero(length):
  assert whiten([np.full(length, 0.1)])[0].tolist() == [0] * length
