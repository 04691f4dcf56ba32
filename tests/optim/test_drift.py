import jax
import numpy as np
import optax
import pytest

from rl_lm.optim import iso_metrics, isospectral, spectrum_drift
from tests.optim.helpers import decoder_tree, gaussian, like, train


def test_drift_is_measured_on_the_weights_layer_by_layer():
  params = decoder_tree()
  params["layers"]["q_proj"]["kernel"][0] = 0
  params["layers"]["up_proj"]["kernel"][0] *= 100
  state = isospectral(optax.sgd(0.1)).init(params)
  params["embed"]["embedding"] *= 2
  assert spectrum_drift(params, state) < 2e-6
  params["layers"]["up_proj"]["kernel"][1] *= 1.01
  np.testing.assert_allclose(jax.jit(spectrum_drift)(params, state), 0.01, atol=2e-6)


def test_the_state_is_found_inside_other_transformations():
  params = {"w": gaussian(6, 4), "dense": gaussian(6, 4)}
  parts = {"iso": isospectral(optax.adam(1e-5)), "sgd": optax.sgd(0.1)}
  optimizer = optax.chain(optax.clip(1.0), optax.partition(parts, {"w": "iso", "dense": "sgd"}))
  params, state = train(optimizer, params, [like(params, 1)])
  metrics = iso_metrics(state)
  assert (metrics["iso_iterations"], metrics["iso_svd_fallbacks"]) == (1, 0)
  assert 0 < metrics["iso_drift_estimate"] < 1e-6
  assert spectrum_drift(params, state) < 2e-6


def test_without_iso():
  params = gaussian(6, 4)
  state = optax.adam(0.1).init(params)
  assert iso_metrics(state) == {}
  with pytest.raises(ValueError, match="isospectral"):
    spectrum_drift(params, state)
