import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl_lm.objectives import policy_objective
from rl_lm.objectives.surrogates import (
  capped_surrogate,
  cispo_surrogate,
  clipped_surrogate,
  dual_clip_surrogate,
  reinforce_surrogate,
)
from tests.objectives.packing import differentiate, means, pack


@pytest.mark.parametrize(
  "surrogate, advantage, ratio, clip_high, loss, slope",
  [
    (clipped_surrogate, 1, 1.25, 0.2, -1.2, 0),
    (clipped_surrogate, 1, 1.25, 0.28, -1.25, -1.25),
    (clipped_surrogate, 1, 0.7, 0.2, -0.7, -0.7),
    (clipped_surrogate, -1, 0.7, 0.5, 0.8, 0),
    (clipped_surrogate, -1, 5, 0.2, 5, 5),
    (clipped_surrogate, 1, 5, math.inf, -5, -5),
    (dual_clip_surrogate(), -1, 5, 0.2, 3, 0),
    (dual_clip_surrogate(), 1, 5, math.inf, -5, -5),
    (cispo_surrogate(cap=1.2), 1, 1.5, 0.2, 1.4448, -1.2),
    (cispo_surrogate(cap=5), 1, 1.5, 0.2, 1.8060, -1.5),
    (cispo_surrogate(), -1, 0.5, 0.2, -0.6020, 0.5),
    (cispo_surrogate(floor=0.8), -1, 0.5, 0.2, -0.9632, 0.8),
    (reinforce_surrogate, 2, 5, 0.2, 2.4079, -2),
    (capped_surrogate(), 1, 1.5, 0.2, -1.28, 0),
    (capped_surrogate(), -1, 1.5, 0.2, 1.28, 0),
    (capped_surrogate(), -1, 0.1, 0.2, 0.1, 0.1),
    (capped_surrogate(keep_gradient=True), -1, 1.5, 0.2, 1.28, 1.28),
    (capped_surrogate(keep_gradient=True), 1, 1.1, 0.2, -1.1, -1.1),
    (capped_surrogate(cap=math.inf, keep_gradient=True), 1, 9, 0.2, -9, -9),
  ],
)
def test_worked_values(surrogate, advantage, ratio, clip_high, loss, slope, transform):
  def at(logprob):
    moving_ratio = jnp.exp(logprob - math.log(0.3 / ratio))
    return surrogate(moving_ratio, jnp.float32(advantage), logprob, 0.2, clip_high)

  assert_allclose(transform(jax.value_and_grad(at))(jnp.log(0.3)), (loss, slope), atol=5e-5)


@pytest.mark.parametrize("build", [capped_surrogate, cispo_surrogate, dual_clip_surrogate])
def test_a_clip_width_is_not_taken_for_a_cap(build):
  with pytest.raises(ValueError, match="cap"):
    build(cap=0.2)


@pytest.mark.parametrize("floor", [-0.1, 10, math.nan])
def test_a_floor_is_a_ratio_of_at_most_one(floor):
  with pytest.raises(ValueError, match="floor"):
    cispo_surrogate(floor=floor)


@pytest.mark.parametrize("surrogate", [capped_surrogate(), cispo_surrogate(), reinforce_surrogate])
def test_a_width_that_would_be_ignored_is_refused(surrogate):
  with pytest.raises(ValueError, match=r"ignore .*clip_high=5"):
    policy_objective(surrogate=surrogate, clip_high=5)


@pytest.mark.parametrize(
  "surrogate, tokens, without_gradient",
  [
    (clipped_surrogate, dict(clip_low=1, clip_high=2), 3),
    (dual_clip_surrogate(), dict(clip_low=1, clip_high=2, dual_clip=1), 4),
    (cispo_surrogate(cap=3), dict(capped=2), 0),
    (cispo_surrogate(cap=1.2, floor=0.8), dict(capped=4, floored=3), 0),
    (capped_surrogate(), dict(capped=4), 4),
    (reinforce_surrogate, {}, 0),
    (lambda ratio, advantage, *_: -ratio * advantage, {}, 0),
  ],
)
def test_logged_fractions_are_those_of_the_surrogate_in_use(surrogate, tokens, without_gradient):
  ratios, advantage = [0.5, 0.7, 1, 1.5, 4, 0.5, 1.5, 4], [1] * 5 + [-1] * 3
  packed = pack([dict(logprob=np.log(ratios) - 2, old_logprob=-2.0, advantage=advantage)])
  _, metrics, gradient = differentiate(policy_objective(surrogate=surrogate))(*packed)
  assert means(metrics) == {"mismatch": 0} | {f"{k}_fraction": n / 8 for k, n in tokens.items()}
  assert (gradient.logprob[packed[1].mask] == 0).sum() == without_gradient
