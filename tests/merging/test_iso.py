import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm.merging import iso_merge, merge_matrix
from tests.optim.helpers import decoder_tree, drift, gaussian, like

W0 = np.diag([2.0, 1.0])


def rotation(t):
  return np.array([[np.cos(t), -np.sin(t)], [np.sin(t), np.cos(t)]])


def tuned(base, seed, size=0.05):
  return jax.tree.map(lambda w, noise: w + size * noise, base, like(base, seed))


TURNED = rotation(0.1) @ W0
ALONE = [[1.990107, -0.099340], [0.198679, 0.995054]]


@pytest.mark.parametrize(
  ("experts", "coefficients", "expected"),
  [
    ([TURNED], [1], ALONE),
    ([TURNED, TURNED], [0.5, 0.5], ALONE),
    ([W0, TURNED], [0, 1], ALONE),
    ([TURNED, W0 @ rotation(0.1)], [0.555556] * 2, [[1.990800, -0.165879], [0.165879, 0.990800]]),
    ([TURNED, W0 @ rotation(-0.2)], [1.5, 1.5], [[1.937862, 0.422956], [0.001418, 1.032375]]),
    ([np.diag([2.2, 0.9])], [0], W0),
  ],
  ids=["one", "twice", "with_base", "both_sides", "clipped", "spectrum_only"],
)
def test_worked_values(experts, coefficients, expected):
  merged, weights = merge_matrix(W0, experts)
  np.testing.assert_allclose(weights, coefficients, rtol=0, atol=1e-5)
  np.testing.assert_allclose(merged, expected, rtol=0, atol=1e-5)
  np.testing.assert_allclose(iso_merge(W0, experts), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(9, 6), (6, 9)])
def test_the_spectrum_is_kept_and_order_is_ignored(shape):
  base = gaussian(*shape, dtype=np.float64)
  experts = [tuned(base, seed) for seed in (1, 2, 3)]
  merged = iso_merge(base, experts)
  assert drift(merged, base) < 1e-13
  assert np.abs(merged - base).max() > 0.05
  np.testing.assert_allclose(iso_merge(base, experts[::-1]), merged, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("modes", "kept"), [(1, 1), (5, 4), (64, 58)])
def test_trailing_modes_are_ignored(modes, kept):
  base = np.eye(modes + 1, modes) * np.arange(modes, 0, -1)
  for mode in range(kept - 1, modes):
    turn, plane = np.eye(modes + 1), [mode, modes]
    turn[np.ix_(plane, plane)] = rotation(0.1)
    merged, _ = merge_matrix(base, [turn @ base])
    assert (np.abs(merged - base).max() > 1e-6) == (mode < kept)


def test_a_singular_system_gives_coefficients_of_one():
  _, weights = merge_matrix(1e6 * W0, [1e6 * TURNED] * 2)
  np.testing.assert_array_equal(weights, [1, 1])


def test_signs_are_decided_on_the_output_side():
  # The output side turns by more than a right angle, so the two sides disagree on the signs.
  expert = rotation(2.0) @ W0 @ rotation(0.3)
  right, wrong = merge_matrix(W0, [expert])[0], merge_matrix(W0, [expert.T])[0].T
  u, v = (rotation(np.arctan(np.sin(t))) for t in (2.0 - np.pi, np.pi - 0.3))
  np.testing.assert_allclose(right, u @ W0 @ v.T, atol=1e-9)
  assert np.abs(right - wrong).max() > 0.1

  def tree(w):
    return {"embedding": w, "lm_head": {"kernel": w.T}, "proj": {"kernel": w.T}}

  chex.assert_trees_all_close(iso_merge(tree(W0), [tree(expert)]), tree(right), atol=1e-12)


def test_a_decoder_tree():
  base = decoder_tree()
  experts = [tuned(base, seed) for seed in (1, 2)]

  def expect(path, w, *others):
    if path[-1].key == "embedding":
      return merge_matrix(w, others)[0]
    if path[-1].key == "kernel":
      return np.stack([merge_matrix(w[i].T, [x[i].T for x in others])[0].T for i in range(2)])
    return np.mean(others, axis=0)

  merged = iso_merge(base, experts)
  chex.assert_trees_all_close(merged, jax.tree.map_with_path(expect, base, *experts), atol=1e-6)
  chex.assert_trees_all_equal_dtypes(merged, base)


def test_other_leaves_are_copied_and_narrow_dtypes_kept():
  base = {"step": 3, "ids": np.arange(4), "w": jnp.asarray(W0, jnp.bfloat16)}
  merged = iso_merge(base, [{"step": 9, "ids": np.ones(4, int), "w": TURNED}])
  assert (merged["step"], list(merged["ids"]), merged["w"].dtype) == (3, [0, 1, 2, 3], jnp.bfloat16)
  np.testing.assert_allclose(np.float32(merged["w"]), ALONE, atol=1e-2)


@pytest.mark.parametrize(
  ("experts", "message"),
  [
    ([], "one or more"),
    ({"w": [W0]}, "must be a list"),
    ([{"w": [W0]}, {"v": [W0]}], "Expert 1 lacks 'w/0'"),
    ([{"w": [W0], "v": W0}], "Expert 0 has 'v', which the base lacks"),
    ([{"w": [np.eye(3)]}], r"shape \(3, 3\) at 'w/0', but the base has \(2, 2\)"),
    ([{"w": (W0,)}], "other kinds of container"),
    ([{"w": [W0 * np.nan]}], "Expert 0 has NaN or infinity in 'w/0'"),
  ],
)
def test_experts_that_do_not_fit(experts, message):
  with pytest.raises(ValueError, match=message):
    iso_merge({"w": [W0]}, experts)


def test_keep_ratio():
  base = gaussian(6, 6, dtype=np.float64)
  expert = tuned(base, 1, size=0.01)
  errors = [np.linalg.norm(iso_merge(base, [expert], keep_ratio=r) - expert) for r in (1, 0.3)]
  assert errors[0] < errors[1]
  with pytest.raises(ValueError, match="keep_ratio"):
    iso_merge(base, [expert], keep_ratio=0)
