import math

import chex
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl_lm.objectives import policy_objective, token_ratio
from rl_lm.objectives.ratios import effective_shares, trajectory_ratio
from rl_lm.objectives.surrogates import capped_surrogate, reinforce_surrogate
from tests.objectives.packing import by_episode, differentiate, means, pack

TIC = dict(ratio=trajectory_ratio, surrogate=capped_surrogate())
GRPO2 = dict(ratio=token_ratio, surrogate=capped_surrogate())


def episodes(ratios, advantages):
  return [
    dict(logprob=np.log(own) - 1, old_logprob=-1.0, advantage=advantage)
    for own, advantage in zip(ratios, advantages, strict=True)
  ]


GROUP = episodes([(1.1, 1.2), (0.9, 0.8), (1.05, 1.1), (1.5, 1.0)], [0.5, -0.5, 0.5, -0.5])


@pytest.mark.parametrize(
  "options, value, slopes",
  [
    (TIC, -0.0271875, [0, 0.045, -0.0721875, 0]),
    (
      TIC | dict(surrogate=capped_surrogate(keep_gradient=True)),
      -0.0271875,
      [-0.08, 0.045, -0.0721875, 0.08],
    ),
    (
      dict(ratio=trajectory_ratio, clip_low=math.inf, clip_high=0.28),
      -0.0134375,
      [0, 0.045, -0.0721875, 0.09375],
    ),
    (GRPO2, -0.029375, np.array([[-1.1, -1.2], [0.9, 0.8], [-1.05, -1.1], [0, 1]]) / 16),
  ],
)
def test_the_worked_group(options, value, slopes, transform):
  stats, batch = pack(GROUP)
  loss, _, gradient = transform(differentiate(policy_objective(**options)))(stats, batch)
  assert_allclose(loss, value, atol=1e-7)
  for found, expected in zip(by_episode(gradient.logprob, batch), slopes, strict=True):
    assert_allclose(found, expected, atol=1e-7)


def test_a_long_response_counts_once_in_the_loss_and_the_metrics():
  stats, batch = pack(episodes([[1.1, 1, 1, 1, 1], [0.5], [2, 1]], [1, -1, 1]))
  loss, metrics, gradient = differentiate(policy_objective(**TIC))(stats, batch)
  assert_allclose(loss, -(1.1 - 0.5 + 1.28) / 8, rtol=1e-6)
  assert_allclose(gradient.logprob[batch.mask], np.array([-1.1] * 5 + [0.5, 0, 0]) / 8, rtol=1e-6)
  assert_allclose(metrics["capped_fraction"], (1, 3))
  share = 3.6**2 / (3 * (1.1**2 + 0.5**2 + 2**2))
  assert effective_shares(means(metrics)) == pytest.approx({"ratio_effective_share": share})


@pytest.mark.parametrize("options", [TIC, GRPO2])
def test_on_policy_the_gradient_is_reinforces(options):
  packed = pack(episodes([[1, 1, 1], [1]], [2, -1]))
  plain = differentiate(policy_objective(surrogate=reinforce_surrogate))(*packed)
  chex.assert_trees_all_close(differentiate(policy_objective(**options))(*packed)[2], plain[2])


@pytest.mark.parametrize("keep_gradient, slope", [(False, 0), (True, 1.28 / 6)])
def test_a_product_that_would_overflow_is_capped(keep_gradient, slope):
  stats, batch = pack(episodes([np.exp([70.0] * 3), np.exp([-70.0] * 3)], [-1, 1]))
  surrogate = capped_surrogate(keep_gradient=keep_gradient)
  result = differentiate(policy_objective(ratio=trajectory_ratio, surrogate=surrogate))(
    stats, batch
  )
  chex.assert_tree_all_finite(result)
  assert_allclose(result[2].logprob[batch.mask], [slope] * 3 + [0] * 3, atol=1e-7)
