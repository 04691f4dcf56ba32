import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding

from rl_lm import optim
from rl_lm.optim.retraction import polar_by_products
from rl_lm.optim.spreading import spread
from rl_lm.optim.svd import svd_on_host
from tests.optim.helpers import defect, gaussian, nearest_frame, stepper


def on_mesh(*spec):
  return NamedSharding(
    Mesh(np.reshape(jax.devices()[:8], (2, 2, 2)), ("a", "b", "c")), jax.P(*spec)
  )


@pytest.mark.parametrize(
  ("count", "spec"),
  [(3, ("b", "c")), (11, ("c", ("a", "b"))), (16, (None, None)), (9, ("c", None))],
)
def test_each_matrix_goes_whole_to_one_device_and_returns_to_its_place(count, spec):
  def function(stack, scale):
    # The first result has an odd number of columns, which no axis can cut.
    return stack[:, :, :3] * scale[:, None], stack.mT @ stack, jnp.full(len(stack), len(stack))

  stacks = gaussian(count, 4, 8), gaussian(count, 3, seed=1)
  *found, shares = jax.jit(lambda *x: spread(function, on_mesh(*spec), *x))(*stacks)
  for a, b in zip(found, function(*stacks), strict=False):
    np.testing.assert_allclose(a, b, atol=1e-5)
  assert shares.tolist() == [-(-count // 8)] * count


def test_stacked_experts_step_as_on_one_device_and_their_drift_is_measured():
  optimizer = optim.isospectral(optax.adam(1e-2), select=lambda name, leaf: True)
  w, where = {"w": gaussian(3, 3, 8, 6)}, {"w": on_mesh(None, None, "b", "c")}

  def first_step(w):
    return stepper(optimizer)(w, optimizer.init(w), jax.tree.map(jnp.cos, w))

  def shared(w):
    with optim.sharded_as(where):
      return first_step(w)

  found, state = jax.jit(shared, out_shardings=(where, None))(jax.device_put(w, where))
  np.testing.assert_allclose(found["w"], jax.jit(first_step)(w)[0]["w"], atol=2e-5)
  assert optim.spectrum_drift(found, state) < 1e-5
  stretched = {"w": jax.device_put(found["w"].at[2, 1].multiply(1.5), where["w"])}
  assert optim.spectrum_drift(stretched, state) == pytest.approx(0.5, abs=1e-5)


def test_the_svd_that_a_tpu_leaves_to_its_host():
  stack = gaussian(5, 6, 10)
  u, sigma, v = map(np.array, jax.jit(lambda x: spread(svd_on_host, on_mesh("b", "c"), x))(stack))
  np.testing.assert_allclose(sigma, np.linalg.svd(stack, compute_uv=False), atol=1e-5)
  np.testing.assert_allclose(u * sigma[:, None] @ v.swapaxes(1, 2), stack, atol=1e-5)
  assert defect(u) < 1e-6 and defect(v) < 1e-6


@pytest.mark.parametrize("least", [1.0, 1e-2, 1e-4])
def test_the_polar_factor_that_a_tpu_falls_back_on(least):
  u, v = nearest_frame(gaussian(48, 32)), nearest_frame(gaussian(32, 32, seed=1))
  found = jax.jit(polar_by_products)(np.float32(1e3 * u * np.geomspace(1, least, 32) @ v.T))
  np.testing.assert_allclose(found, u @ v.T, atol=1e-6 / least)
  assert defect(found) < 2e-6
