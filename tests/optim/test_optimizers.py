import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rl_lm.optim import OPTIMIZERS, iso_metrics, isospectral, make_optimizer, make_schedule
from tests.optim.helpers import decoder_tree, drift, gaussian, like, stepper, train


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_contract(name):
  """Learns under jit with donation, traces once, and keeps shapes, dtypes and key paths."""
  start = decoder_tree()
  target, traces = like(start, 1), []
  optimizer = make_optimizer(
    name, make_schedule(1e-2, 20, warmup_steps=2), weight_decay=0.01, max_grad_norm=1.0
  )

  def step(params, state):
    traces.append(1)
    return stepper(optimizer)(params, state, optax.tree.sub(params, target))

  step = jax.jit(step, donate_argnums=(0, 1))
  params = jax.tree.map(jnp.array, start)
  state = optimizer.init(params)
  with jax.numpy_rank_promotion("raise"):
    for _ in range(20):
      params, state = step(params, state)

  assert len(traces) == 1
  chex.assert_trees_all_equal_shapes_and_dtypes(
    (params, state), (start, jax.eval_shape(optimizer.init, start))
  )
  for w, w0, goal in zip(*map(jax.tree.leaves, (params, start, target)), strict=True):
    assert np.linalg.norm(w - goal) < np.linalg.norm(w0 - goal)
  names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(start)]
  for path, leaf in jax.tree.leaves_with_path(state):
    assert leaf.size > 0
    assert leaf.dtype in (np.float32, np.int32)
    assert leaf.ndim < 2 or any(name in jax.tree_util.keystr(path) for name in names)
  moved = drift(*(tree["layers"]["up_proj"]["kernel"] for tree in (params, start)))
  assert (moved < 1e-5) == bool(iso_metrics(state)) == name.startswith("iso_")


@pytest.mark.parametrize("limit", [0.1, 1e3])
def test_adamw_is_that_of_optax_without_decay_on_norms_and_biases(limit):
  params = decoder_tree()
  gradients = [optax.tree.scale(seed, like(params, seed)) for seed in (1, 2)]
  mask = jax.tree.map_with_path(lambda path, _: path[-1].key in ("kernel", "embedding"), params)
  options = {"b1": 0.8, "b2": 0.9, "eps": 1e-3, "weight_decay": 0.3}
  ours = make_optimizer("adamw", 0.1, max_grad_norm=limit, **options)
  theirs = optax.chain(optax.clip_by_global_norm(limit), optax.adamw(0.1, mask=mask, **options))
  chex.assert_trees_all_close(*(train(o, params, gradients)[0] for o in (ours, theirs)), atol=1e-6)


@pytest.mark.parametrize("name", ["muon", "iso_muon"])
def test_muon_takes_each_layer_alone_and_leaves_the_rest_to_adamw(name):
  params = {"kernel": gaussian(2, 4, 6), "bias": gaussian(2, 6), "embedding": gaussian(6, 4)}
  gradients = [like(params, seed) for seed in (1, 2)]
  trained, _ = train(make_optimizer(name, 1e-2), params, gradients)

  expected, _ = train(optax.adam(1e-2), params, gradients)
  single = optax.contrib.muon(1e-2)
  single = isospectral(single) if name == "iso_muon" else single
  layers, _ = train(single, list(params["kernel"]), [list(g["kernel"]) for g in gradients])
  chex.assert_trees_all_close(trained, {**expected, "kernel": np.stack(layers)}, atol=2e-5)


def test_iso_clips_the_frame_gradients_with_the_dense_leaves():
  params = {"w": np.diag(np.float32([2, 1])), "b": np.zeros(1, np.float32)}
  grads = {"w": np.float32([[1, 2], [-3, 4]]), "b": np.float32([4])}
  _, state = train(make_optimizer("iso_adamw", 0.1, b1=0.0, max_grad_norm=1.0), params, [grads])
  clipped = optax.tree.get(state.inner, "mu")
  # The squares of G_U, G_V and b add up to 60 + 45 + 16 = 11^2.
  np.testing.assert_allclose(clipped["b"], [4 / 11], rtol=1e-6)
  np.testing.assert_allclose(optax.tree.norm(clipped), 1, rtol=1e-6)


def test_a_zero_gradient_survives_clipping_and_decay_spares_the_frames():
  params = {"w": gaussian(6, 4), "b": gaussian(4), "embedding": gaussian(6, 4)}
  optimizer = make_optimizer("iso_adamw", 0.1, weight_decay=5.0, max_grad_norm=1.0)
  trained, state = train(optimizer, params, [optax.tree.zeros_like(params)])
  chex.assert_trees_all_close(trained, {**params, "embedding": params["embedding"] / 2}, atol=5e-6)
  assert iso_metrics(state)["iso_iterations"] == 1


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"name": "lion"}, "Choose from adamw, muon, iso_adamw, iso_muon"),
    ({"learning_rate": -1.0}, "learning_rate"),
    ({"max_grad_norm": -1.0}, "max_grad_norm"),
    ({"b2": 1.0}, "b2"),
  ],
)
def test_bad_options(options, message):
  with pytest.raises(ValueError, match=message):
    make_optimizer(**{"name": "adamw", "learning_rate": 0.1, **options})
