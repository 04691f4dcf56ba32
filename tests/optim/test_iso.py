import doctest

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rl_lm.optim import Frames, iso, iso_metrics, isospectral, spectrum_drift
from tests.optim.helpers import (
  decoder_tree,
  defect,
  drift,
  gaussian,
  like,
  nearest_frame,
  stepper,
  train,
)

W0 = np.diag([2.0, 1.0])
G = np.array([[1.0, 2.0], [-3.0, 4.0]])


def recorder():
  """An optimizer that stands still and keeps the last gradient as its state."""
  return optax.GradientTransformation(lambda p: p, lambda g, *_: (optax.tree.zeros_like(g), g))


def tangent_projection():
  return optax.stateless_with_tree_map(lambda g, x: g - x @ (x.T @ g + g.T @ x) / 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
  ("inner", "expected"),
  [
    (optax.sgd(0.1), [[1.331280, -1.220340], [1.275810, 0.332820]]),
    (optax.adam(0.1), [[1.963415, -0.329268], [0.329268, 0.963415]]),
    # Another algorithm, which ISO must not be by default.
    (
      optax.chain(tangent_projection(), optax.adam(0.1)),
      [[1.970297, -0.297030], [0.297030, 0.970297]],
    ),
  ],
  ids=["sgd", "adam", "projected_adam"],
)
def test_worked_step(inner, expected, dtype):
  with jax.enable_x64(dtype is np.float64):
    optimizer, w0 = isospectral(inner), W0.astype(dtype)
    w, _ = stepper(optimizer)(w0, optimizer.init(w0), G.astype(dtype))
  assert w.dtype == dtype
  np.testing.assert_allclose(w, expected, rtol=0, atol=1e-5)


def test_worked_frame_gradients():
  optimizer = isospectral(recorder())
  _, state = optimizer.update(G, optimizer.init(W0), W0)
  signs = np.diag(state.frames.u)
  np.testing.assert_allclose(state.inner.u * signs, [[2, 2], [-6, 4]], atol=1e-6)
  np.testing.assert_allclose(state.inner.v * signs, [[2, -3], [4, 4]], atol=1e-6)


def test_a_request_to_change_only_the_spectrum_moves_nothing():
  optimizer = isospectral(optax.sgd(0.1))
  updates, _ = optimizer.update(np.diag([0.3, -0.2]), optimizer.init(W0), W0)
  np.testing.assert_allclose(updates, 0, atol=1e-5)


def test_frame_gradients_equal_autodiff():
  w, target = gaussian(6, 4), gaussian(6, 4, seed=1)
  optimizer = isospectral(recorder())
  state = optimizer.init(w)

  def loss(w):
    return jnp.sum(jnp.sin(w) * target)

  expected = jax.grad(lambda f: loss(f.u * state.spectrum @ f.v.T))(state.frames)
  _, state = optimizer.update(jax.grad(loss)(w), state, w)
  chex.assert_trees_all_close(state.inner, expected, atol=2e-5)


def test_stacked_layers_follow_a_plain_float64_loop():
  params = decoder_tree()
  gradients = [like(params, seed) for seed in (1, 2, 3)]
  trained, state = train(isospectral(optax.sgd(1e-3)), params, gradients)

  expected = jax.tree.map(lambda w, *gs: w - 1e-3 * sum(gs), params, *gradients)
  for name in ("q_proj", "up_proj"):
    assert max(map(defect, state.frames["layers"][name]["kernel"])) < 1e-5
    for layer, w in enumerate(params["layers"][name]["kernel"]):
      u, s, vt = np.linalg.svd(np.float64(w), full_matrices=False)
      v = vt.T
      for grads in gradients:
        g = grads["layers"][name]["kernel"][layer]
        u, v = nearest_frame(u - 1e-3 * g @ v * s), nearest_frame(v - 1e-3 * g.T @ u * s)
      expected["layers"][name]["kernel"][layer] = u * s @ v.T
  chex.assert_trees_all_close(trained, expected, atol=3e-5)


@pytest.mark.parametrize("inner", [optax.sgd(1e-2), optax.adam(1e-2)], ids=["sgd", "adam"])
def test_the_signs_of_the_first_svd_do_not_matter(inner):
  optimizer, w = isospectral(inner), gaussian(6, 4)
  state, signs = optimizer.init(w), np.float32([1, -1, -1, 1])
  flipped = state._replace(frames=Frames(state.frames.u * signs, state.frames.v * signs))
  runs = [(w, state), (w, flipped)]
  for seed in (1, 2, 3):
    runs = [stepper(optimizer)(*run, like(w, seed)) for run in runs]
    np.testing.assert_allclose(runs[0][0], runs[1][0], atol=2e-5)
  assert np.abs(runs[0][0] - w).max() > 1e-2


def test_the_spectrum_holds_over_thousands_of_steps():
  w0 = gaussian(24, 16) * np.logspace(0, -5, 16, dtype=np.float32)
  trend = gaussian(24, 16, seed=1)

  @jax.jit
  def run(rate):
    optimizer = isospectral(optax.adam(rate))

    def step(carry, noise):
      w, state = stepper(optimizer)(*carry, trend + noise)
      return (w, state), w

    return jax.lax.scan(step, (w0, optimizer.init(w0)), gaussian(3000, 24, 16, seed=2))[1]

  for rate in (1e-6, 1e-5, 1e-4, 1e-3, 1e-2):
    path = run(rate)
    assert drift(path, w0) < 1.5e-5
    assert np.abs(path[-1] - w0).max() > 100 * rate


def test_an_ill_conditioned_matrix_is_factored_accurately_and_a_zero_step_keeps_it():
  spectrum = np.r_[np.logspace(2, -5, 60), np.zeros(4)]
  w = np.float32(nearest_frame(gaussian(96, 64)) * spectrum @ nearest_frame(gaussian(64, 64)))
  moved, state = train(isospectral(optax.sgd(0.0)), w, [w] * 20)
  np.testing.assert_allclose(state.spectrum, spectrum, rtol=0, atol=2e-6 * spectrum[0])
  assert np.linalg.norm(moved - w, 2) < 3e-6 * spectrum[0]


def test_a_huge_step_falls_back_and_keeps_the_spectrum():
  w0 = gaussian(6, 4)
  w, state = train(isospectral(optax.sgd(100.0)), w0, [like(w0, 1), like(w0, 2)])
  assert iso_metrics(state)["iso_svd_fallbacks"] == 4
  assert drift(w, w0) < 1e-5


def test_attention_heads_make_one_matrix():
  params = {"value": {"kernel": gaussian(6, 2, 2)}, "out": {"kernel": gaussian(2, 2, 6)}}
  trained, state = train(isospectral(optax.adam(1e-2)), params, [like(params, 1)])
  for name, shape in (("value", (6, 4)), ("out", (4, 6))):
    assert drift(*(tree[name]["kernel"].reshape(shape) for tree in (trained, params))) < 1e-5
  assert spectrum_drift(trained, state) < 1e-5


def test_select_overrides_the_default():
  optimizer = isospectral(optax.sgd(0.1), select=lambda name, leaf: name == "embed/embedding")
  state = jax.eval_shape(optimizer.init, decoder_tree())
  assert [x.shape for x in jax.tree.leaves(state.frames)] == [(12, 8), (8, 8)]


@pytest.mark.parametrize(
  ("params", "select", "message"),
  [
    ({"bias": np.ones(3), "embedding": W0}, None, "selected no matrix among 2 leaves"),
    ({}, None, "selected no matrix"),
    ({"b": np.ones(3)}, lambda name, leaf: True, "'b'.* not a matrix"),
    ({"w": W0.astype(jnp.bfloat16)}, None, "'w' is bfloat16"),
    ({"w": W0, "b": np.ones(2, np.float16)}, None, "'b' is float16"),
  ],
)
def test_init_refuses(params, select, message):
  with pytest.raises(ValueError, match=message):
    isospectral(optax.sgd(0.1), select=select).init(params)


def test_update_needs_params():
  optimizer = isospectral(optax.sgd(0.1))
  with pytest.raises(ValueError, match="needs the weights"):
    optimizer.update(G, optimizer.init(W0))


def test_extra_arguments_reach_the_inner_optimizer():
  inner = optax.GradientTransformationExtraArgs(
    lambda _: (), lambda g, state, _, *, rate: (optax.tree.scale(-rate, g), state)
  )
  optimizer = isospectral(inner)
  updates, _ = optimizer.update(G, optimizer.init(W0), W0, rate=0.1)
  np.testing.assert_allclose(W0[0] + updates[0], [1.331280, -1.220340], atol=1e-5)


@pytest.mark.parametrize("how", ["pmap", "shard_map", "sharded_jit"])
def test_four_devices_agree_with_one(how):
  optimizer, ws = isospectral(optax.adam(1e-2)), gaussian(4, 8, 4)
  mesh = Mesh(np.array(jax.devices()[:4]), ("x",))

  def first_step(w):
    return stepper(optimizer)(w, optimizer.init(w), jnp.cos(w))[0]

  if how == "pmap":
    result = jax.pmap(first_step)(ws)
  elif how == "shard_map":
    spec = PartitionSpec("x")
    result = jax.jit(jax.shard_map(first_step, mesh=mesh, in_specs=spec, out_specs=spec))(ws)
  else:
    result = jax.jit(first_step)(jax.device_put(ws, NamedSharding(mesh, PartitionSpec(None, "x"))))
  np.testing.assert_allclose(result, first_step(ws), atol=2e-5)


def test_data_parallel_steps_under_pmap_equal_one_devices():
  optimizer, params = isospectral(optax.adam(1e-3)), decoder_tree()
  shares = jax.tree.map(lambda *x: np.stack(x), *(like(params, seed) for seed in range(1, 5)))

  def two_steps(params, grads):
    def step(carry, _):
      return stepper(optimizer)(*carry, grads), None

    return jax.lax.scan(step, (params, optimizer.init(params)), length=2)[0][0]

  expected = jax.jit(two_steps)(params, jax.tree.map(lambda x: x.mean(0), shares))
  found = jax.pmap(lambda own: two_steps(params, jax.lax.pmean(own, "data")), "data")(shares)
  for device in range(4):
    own = jax.tree.map(lambda x, i=device: np.asarray(x)[i], found)
    chex.assert_trees_all_close(own, expected, atol=2e-6)


def test_a_restored_state_continues_exactly(tmp_path):
  optimizer, params = isospectral(optax.adam(1e-2)), {"w": gaussian(6, 4), "b": gaussian(4)}
  step = stepper(optimizer)
  params, state = step(params, optimizer.init(params), like(params, 1))
  with ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(tmp_path / "state", state)
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(tmp_path / "state", optimizer.init(params))
  chex.assert_trees_all_equal(*(step(params, s, like(params, 2)) for s in (state, restored)))


def test_the_docstring_example():
  assert doctest.testmod(iso) == (0, 6)
