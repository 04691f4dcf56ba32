import math

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

from rl_lm.objectives import cispo_surrogate, clipped_surrogate, dual_clip_surrogate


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
    (cispo_surrogate(1.2), 1, 1.5, 0.2, 1.4448, -1.2),
    (cispo_surrogate(5), 1, 1.5, 0.2, 1.8060, -1.5),
  ],
)
def test_worked_values(surrogate, advantage, ratio, clip_high, loss, slope, transform):
  def at(logprob):
    moving_ratio = jnp.exp(logprob - math.log(0.3 / ratio))
    return surrogate(moving_ratio, jnp.float32(advantage), logprob, 0.2, clip_high)

  assert_allclose(transform(jax.value_and_grad(at))(jnp.log(0.3)), (loss, slope), atol=5e-5)


@pytest.mark.parametrize("build", [cispo_surrogate, dual_clip_surrogate])
def test_a_clip_width_is_not_taken_for_a_cap(build):
  with pytest.raises(ValueError, match="cap"):
    build(0.2)
