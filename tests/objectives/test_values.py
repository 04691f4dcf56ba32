import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

from rl_lm.objectives import clipped_value_loss, expectile_loss, ilql_logits


@pytest.mark.parametrize("clip, loss, slope", [(0.2, 0.045, 0), (0.5, 0.005, -0.1)])
def test_clipped_value_loss(clip, loss, slope, transform):
  differentiate = transform(jax.value_and_grad(clipped_value_loss, argnums=(0, 1, 2)))
  value, gradients = differentiate(*jnp.array([0.9, 0.5, 1]), clip)
  assert_allclose([value, *gradients], [loss, slope, 0, 0], atol=1e-6)


def test_expectile_loss(transform):
  value, target = jnp.zeros(2), jnp.array([0.5, -0.5])
  assert_allclose(transform(expectile_loss)(value, target), [0.175, 0.075], rtol=1e-6)
  assert not jax.vmap(jax.grad(expectile_loss, argnums=1))(value, target).any()


def test_ilql_decoding_does_not_depend_on_the_state_value(transform):
  q, value = jnp.array([[1.0, 0], [1, 0]]), jnp.array([0.0, 7])
  logits = transform(ilql_logits)(jnp.zeros((2, 2)), q, value, 2.0)
  assert_allclose(jax.nn.softmax(logits), [[0.8808, 0.1192]] * 2, atol=5e-5)
