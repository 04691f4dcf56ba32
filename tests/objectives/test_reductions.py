import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rl_lm.objectives import REDUCTIONS, episode_weights


@pytest.mark.parametrize(
  "reduction, expected",
  [
    ("token_mean", 1.75),
    ("sequence_mean", 2.5),
    ("sequence_sum", 3.5),
    ("constant", 0.7),
    ("constant_sum", 1.4),
  ],
)
def test_worked_values_with_and_without_an_empty_episode(reduction, expected):
  """The token losses are [1, 1, 1] and [4]."""
  weights = episode_weights(reduction, np.array([3, 1]), 5)
  assert weights.dtype == np.float32
  assert_allclose(weights @ [3, 4], expected, rtol=1e-6)
  assert_array_equal(episode_weights(reduction, np.array([3, 0, 1]), 5), np.insert(weights, 1, 0))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_nothing_to_train_on_gives_zeros(reduction, lengths):
  assert episode_weights(reduction, np.array(lengths), 5).tolist() == lengths


@pytest.mark.parametrize(
  "arguments, message",
  [
    (("sum", [1], 5), "token_mean"),
    (("constant", [-1], 5), "lengths"),
    (("constant", [1], 0), "max"),
  ],
)
def test_bad_arguments_are_named(arguments, message):
  with pytest.raises(ValueError, match=message):
    episode_weights(*arguments)
