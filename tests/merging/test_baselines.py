import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm.merging import METHODS, merge
from tests.merging.test_iso import W0, rotation, tuned
from tests.optim.helpers import decoder_tree, gaussian

FIRST, SECOND = np.array([[0.5, -0.2, 0.1, 0, 0.3], [0.4, 0.3, -0.4, 0.2, 0]])


def merged_move(moves, method, **options):
  """The merged task vector. The base is not zero, so that forgetting it shows."""
  base = np.full_like(moves[0], 2.0)
  return merge(base, [base + move for move in moves], method, **options) - base


def close(actual, expected, atol=1e-9):
  np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)


@pytest.mark.parametrize(
  ("method", "options", "expected"),
  [
    ("average", {}, [0.45, 0.05, -0.15, 0.1, 0.15]),
    ("task_arithmetic", {}, [0.9, 0.1, -0.3, 0.2, 0.3]),
    ("ties", {"density": 0.6}, [0.45, 0.3, -0.4, 0, 0.3]),
    ("dare", {"drop": 0}, [0.9, 0.1, -0.3, 0.2, 0.3]),
    ("dare_ties", {"drop": 0}, [0.45, 0.3, -0.4, 0.2, 0.3]),
    ("tsv", {}, [0.45, 0.05, -0.15, 0.1, 0.15]),
    ("ram", {}, [0.45, 0.05, -0.15, 0.2, 0.3]),
    ("ram", {"threshold": 0.25}, [0.45, 0.3, -0.4, 0, 0.3]),
    ("ram_plus", {}, [0.45, 0.05, -0.15, 0.21, 0.315]),
    ("orthomerge", {"density": 0.6}, [0.45, 0.3, -0.4, 0, 0.3]),
  ],
)
def test_worked_values(method, options, expected):
  close(merged_move([FIRST, SECOND], method, **options), expected)
  close(merged_move([FIRST, SECOND], method, scale=-2, **options), -2 * np.array(expected))


@pytest.mark.parametrize(
  ("method", "options"),
  [
    *((name, {}) for name in ("average", "task_arithmetic", "tsv")),
    *((name, {"density": 1}) for name in ("ties", "orthomerge")),
    ("dare", {"drop": 0}),
    ("ram", {"threshold": 0}),
  ],
)
def test_one_expert_comes_back(method, options):
  base = decoder_tree()
  expert = tuned(base, 1)
  merged = merge(base, [expert], method, **options)
  chex.assert_trees_all_close(merged, expert, atol=1e-5)
  chex.assert_trees_all_equal_dtypes(merged, base)


@pytest.mark.parametrize("method", METHODS)
def test_untouched_experts_give_the_base_and_integers_are_copied(method):
  base = {"w": jnp.asarray(gaussian(3, 5), jnp.bfloat16), "ids": np.arange(3), "none": np.zeros(0)}
  expert = base | {"ids": np.ones(3, int)}
  chex.assert_trees_all_equal(merge(base, [expert, expert], method), base)


@pytest.mark.parametrize("density", [1e-9, 0.2, 0.77, 1])
@pytest.mark.parametrize("levels", [7, 2**20])
def test_ties_ranks_over_the_whole_model_and_keeps_ties(density, levels):
  random = np.random.default_rng(0)
  # Many share their high bits. The second is the larger, and is longer than one block.
  sizes = {"a": (900, 1.0), "b": (140_000, 1.25)}
  expert = {
    name: np.float32(
      scale * (1 + random.integers(levels, size=n) / levels) * random.choice([-1, 1], n)
    )
    for name, (n, scale) in sizes.items()
  }
  magnitudes = np.sort(np.abs(np.concatenate(list(expert.values()))))
  cutoff = magnitudes[-max(1, round(density * len(magnitudes)))]
  merged = merge(jax.tree.map(np.zeros_like, expert), [expert], "ties", density=density)
  chex.assert_trees_all_equal(merged, jax.tree.map(lambda x: x * (np.abs(x) >= cutoff), expert))


def test_a_drawn_election_goes_to_the_positive():
  moves = np.array([[0.25, -1], [-0.25, 0.25], [0, 0.5]])
  close(merged_move(moves, "ties", density=1), [0.25, -1])


def test_dare_keeps_the_mean_and_draws_for_each_expert_tensor_and_seed():
  base = {"a": np.zeros(200_000), "b": np.zeros(200_000)}
  experts = [jax.tree.map(lambda x, size=size: x + size, base) for size in (1, 2)]
  merged, again, other = (merge(base, experts, "dare", drop=0.75, seed=s) for s in (0, 0, 1))
  values, counts = np.unique(merged["a"], return_counts=True)
  close(values, [0, 4, 8, 12])
  close(counts / counts.sum(), np.array([9, 3, 3, 1]) / 16, atol=0.005)
  chex.assert_trees_all_equal(merged, again)
  assert np.mean(merged["a"] != merged["b"]) > 0.5 < np.mean(merged["a"] != other["a"])


def test_ram_plus_counts_over_the_whole_model():
  base = {"a": np.zeros(2), "b": np.zeros(3)}
  first, second = {"a": np.ones(2), "b": np.ones(3)}, base | {"a": np.array([3.0, 0])}
  merged = merge(base, [first, second], "ram_plus", boost=2)  # One shared entry to four unique.
  chex.assert_trees_all_close(merged, {"a": np.array([2, 1.25]), "b": np.full(3, 1.25)})


def test_tsv():
  first, second = np.diag([2.0, 0]), np.full((2, 2), 0.5)
  expected = np.array([[1.853553, -0.353553], [-0.353553, 1.146447]])
  close(merged_move([first, second], "tsv"), expected, atol=1e-6)
  close(merged_move([first, second], "tsv", scale=0.5), expected / 2, atol=1e-6)
  close(merged_move([W0, 0 * W0], "tsv"), first)  # Only the leading mode of each.
  close(merged_move([second, second], "tsv"), second)
  close(merged_move([first, second, W0], "tsv"), (first + second + W0) / 3)


def orthomerge(base, experts, **options):
  trees = [{"weight": matrix} for matrix in (base, *experts)]
  return merge(trees[0], trees[1:], "orthomerge", **options)["weight"]


def test_orthomerge_on_rotations():
  # The generator of a turn by t is tan(t / 2) times that of a right angle.
  for angles in ((0.2, 0.4), (-0.2, 0.4)):
    mean = np.mean(np.abs(np.tan(np.array(angles) / 2)))
    merged = orthomerge(W0, [W0 @ rotation(t) for t in angles])
    close(merged, W0 @ rotation(2 * np.arctan(mean)))
  close(orthomerge(W0, [W0 @ rotation(0.3), W0 @ rotation(-0.3)]), W0)
  close(orthomerge(W0, [np.diag([2.0, -1])], density=1), np.diag([2, -1]))  # A reflection.


def test_orthomerge_gives_an_untouched_expert_no_vote():
  base = gaussian(7, 4, dtype=np.float64)
  stretched = base @ (np.eye(4) + 0.01 * base.T @ base)  # It has no rotation.
  close(orthomerge(base, [base, stretched], density=1), stretched)


@pytest.mark.parametrize("shape", [(7, 4), (4, 4), (3, 7)])
def test_orthomerge_against_the_formulas(shape):
  base, eye = gaussian(*shape, dtype=np.float64) + 2 * np.eye(*shape), np.eye(shape[1])
  experts = [tuned(base, seed) for seed in (1, 2)]

  def generator(expert):
    u, _, vt = np.linalg.svd(base.T @ expert + 1e-8 * eye)  # Free directions turn the least.
    return np.linalg.inv(u @ vt + eye) @ (u @ vt - eye)

  def turned(a):
    return base @ np.linalg.inv(eye - a) @ (eye + a)

  each = [generator(expert) for expert in experts]
  joint = sum(each) * np.mean([np.linalg.norm(a) for a in each]) / np.linalg.norm(sum(each))
  rest = merged_move(
    [x - turned(a) for x, a in zip(experts, each, strict=True)], "ties", density=0.5
  )
  close(orthomerge(base, experts, density=0.5), turned(joint) + rest, atol=1e-5)


@pytest.mark.parametrize(
  ("method", "options", "message"),
  [
    ("slerp", {}, "no method 'slerp'. Choose from: iso, average"),
    ("iso", {"scale": 2}, "iso has no option 'scale'. It takes: keep_ratio"),
    ("average", {"scale": np.nan}, "scale is nan"),
    ("tsv", {"scale": "big"}, "scale is 'big'"),
    ("ties", {"density": 0}, "density is 0"),
    ("orthomerge", {"density": True}, "density is True"),
    ("dare", {"drop": 1}, "drop is 1"),
    ("dare_ties", {"seed": 0.5}, "seed is 0.5"),
    ("ram", {"threshold": -1}, "threshold is -1"),
    ("ram_plus", {"boost": 0.5}, "boost is 0.5"),
  ],
)
def test_bad_options(method, options, message):
  with pytest.raises(ValueError, match=message):
    merge(W0, [W0], method, **options)
