"""What the studies' conclusions rest on, apart from the library."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from benchmarks.studies.iso import steps_to
from benchmarks.studies.spectrum_only import spectrum_only


def test_the_control_moves_singular_values_and_nothing_else():
  turn = np.array([[0.6, -0.8], [0.8, 0.6]])
  params = {"kernel": jnp.array(turn @ np.diag([2.0, 1.0])), "bias": jnp.ones(2)}
  # In the kernel's own frames, the slopes of its singular values are 0.1 and -0.4.
  grads = {"kernel": jnp.array(turn @ [[0.1, 0.2], [-0.3, -0.4]]), "bias": jnp.ones(2)}
  optimizer = spectrum_only(0.25)
  updates, _ = optimizer.update(grads, optimizer.init(params), params)
  moved = optax.apply_updates(params, updates)
  np.testing.assert_allclose(moved["kernel"], turn @ np.diag([1.75, 1.25]), atol=1e-5)
  np.testing.assert_array_equal(moved["bias"], params["bias"])


def test_steps_to_a_score_are_read_from_the_first_crossing():
  scores = {0: -0.2, 5: 0.0, 10: 0.4, 15: 0.0, 20: 0.5}
  assert steps_to(0.1, scores) == pytest.approx(6.25)
  assert steps_to(0.6, scores) is None
