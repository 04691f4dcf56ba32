import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from rl_lm.objectives import bradley_terry_loss, dpo_loss, ipo_loss


def test_dpo(transform):
  chosen, rejected = jnp.array([1.0, 0]), jnp.array([-0.5, 0])
  assert_allclose(transform(dpo_loss)(chosen, rejected), [0.6210, np.log(2)], atol=5e-5)
  smoothed = transform(dpo_loss)(chosen, rejected, label_smoothing=0.1)
  assert_allclose(smoothed, [0.9 * 0.6210 + 0.1 * 0.7710, np.log(2)], atol=5e-5)


def test_ipo_on_sums_and_on_means(transform):
  losses = transform(ipo_loss)(jnp.array([1, 1 / 2]), jnp.array([-0.5, -0.5 / 4]))
  assert_allclose(losses, [12.25, 19.1406], atol=5e-5)


def test_bradley_terry_stays_finite_at_large_gaps(transform):
  losses = transform(bradley_terry_loss)(jnp.array([2.0, 1000]), jnp.array([0.5, 2000]))
  assert_allclose(losses, [0.2014, 1000], atol=5e-5)
