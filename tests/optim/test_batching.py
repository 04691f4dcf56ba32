import jax
import numpy as np
import optax
import pytest

from rl_lm import optim
from rl_lm.optim import batching
from rl_lm.optim.svd import quick_svd
from tests.optim.helpers import defect, gaussian, nearest_frame


def test_kernels_of_one_shape_share_a_call_while_they_fit(monkeypatch):
  monkeypatch.setattr(batching, "BUDGET", 4 * 6)
  shapes, calls = [(2, 3), (3, 2), (2, 2, 3), (2, 3), (3, 2, 2, 3)], []
  kernels = {i: (gaussian(*shape, seed=i),) for i, shape in enumerate(shapes)}

  def sums(stack):
    calls.append(stack.shape)
    return (stack.sum(-1),)

  (found,) = batching.map_matrices(sums, kernels)
  assert calls == [(4, 2, 3), (6, 2, 3), (1, 3, 2)]
  for i, (kernel,) in kernels.items():
    np.testing.assert_allclose(found[i], kernel.sum(-1), atol=1e-6)


def test_a_batch_steps_as_its_matrices_would_alone():
  optimizer = optim.isospectral(optax.sgd(1.0))

  @jax.jit
  def step(params, grads):
    return optimizer.update(grads, optimizer.init(params), params)[0]

  # From one Newton-Schulz iteration to the SVD fallback.
  params = [gaussian(24, 8, seed=i) for i in range(4)]
  grads = [size * gaussian(24, 8, seed=9) for size in (1e-6, 1e-4, 2e-3, 1.0)]
  for together, weight, grad in zip(step(params, grads), params, grads, strict=True):
    np.testing.assert_allclose(together, step(weight, grad), atol=2e-5)


@pytest.mark.parametrize("wide", [False, True])
def test_the_quick_svd_is_the_svd_at_any_condition(wide):
  u, v = nearest_frame(gaussian(200, 64)), nearest_frame(gaussian(64, 64, seed=1))
  spectra = np.array([np.geomspace(1, least, 64) for least in (1, 0.3, 0.021, 0.019, 1e-3, 1e-9)])
  spectra = np.vstack([spectra, np.zeros(64)])
  stack = np.float32((u * spectra[:, None]) @ v.T)
  stack = stack.swapaxes(1, 2) if wide else stack
  left, sigma, right = map(np.float64, jax.jit(quick_svd)(stack))
  np.testing.assert_allclose(sigma, spectra, atol=2e-6)
  np.testing.assert_allclose((left * sigma[:, None]) @ right.swapaxes(1, 2), stack, atol=2e-6)
  assert defect(left) < 1e-5 and defect(right) < 1e-5
