import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rl_lm import objectives
from rl_lm.objectives import ADVANTAGES, dr_grpo, grpo, rloo
from rl_lm.objectives.advantages import clipped_grpo
from rl_lm.types import Episode, Example, Score


def group(rewards):
  """The i-th episode has i + 1 tokens."""
  return [
    Episode(Example("0", "?"), (1,), ids, ids == 0, ids, score=Score(reward))
    for length, reward in enumerate(rewards, 1)
    for ids in [np.zeros(length, np.int32)]
  ]


@pytest.mark.parametrize(
  "name, rewards, expected",
  [
    ("grpo", [1, 0, 0, 0.5], [1.3056, -0.7833, -0.7833, 0.2611]),
    ("dr_grpo", [1, 0, 0, 0.5], [0.625, -0.375, -0.375, 0.125]),
    ("rloo", [1, 0, 0, 0.5], [0.8333, -0.5, -0.5, 0.1667]),
    ("dr_grpo", [1, 1, 1, 0, 0, -2, -2, -3], [1.5, 1.5, 1.5, 0.5, 0.5, -1.5, -1.5, -2.5]),
  ],
)
def test_worked_values(name, rewards, expected):
  [advantages] = ADVANTAGES[name]([group(rewards)])
  for length, (values, value) in enumerate(zip(advantages, expected, strict=True), 1):
    assert (values.shape, values.dtype) == ((length,), np.float32)
    assert_allclose(values, value, atol=5e-5)


def test_grpo_with_the_epsilon_of_trl():
  assert_allclose(grpo([1, 0, 0, 0.5], eps=1e-4), [1.3053, -0.7832, -0.7832, 0.2611], atol=5e-5)


@pytest.mark.parametrize("estimator", [grpo, dr_grpo, rloo])
@pytest.mark.parametrize(
  "rewards",
  [np.full(7, 0.7, np.float32), [0.1] * 3, [0] * 8, [3], [np.nan, 3], [np.nan] * 2, []],
)
def test_a_group_without_contrast_gives_exactly_zero(estimator, rewards):
  assert_array_equal(estimator(rewards), np.zeros(len(rewards)), strict=True)


@pytest.mark.parametrize("name, scale", [("dr_grpo", 1), ("rloo", 1.5), ("grpo", math.sqrt(12))])
def test_invalid_rewards_stay_out_of_the_baseline(name, scale):
  expected = scale * np.array([-1 / 6, -1 / 6, 1 / 3, 0])
  for invalid in (np.nan, -np.inf):
    assert_allclose(getattr(objectives, name)([-1, -1, -0.5, invalid]), expected, atol=1e-5)
  some, none = ADVANTAGES[name]([group([-1, -1, -0.5, None]), group([None, None])])
  assert_allclose([values[0] for values in some], expected, atol=1e-5)
  assert_array_equal(np.concatenate(none), 0)


def test_a_users_estimator_sees_each_groups_valid_rewards():
  advantage = objectives.group_advantage(lambda rewards: rewards - rewards.max())
  result = advantage([group([1, None, 3]), group([None]), group([7, 2])])
  assert [[values[0] for values in one] for one in result] == [[-2, 0, 0], [0], [0, -5]]


@pytest.mark.parametrize("estimator", [np.mean, lambda r: r[1:], lambda r: r * np.nan])
def test_a_faulty_estimator_is_reported(estimator):
  with pytest.raises(ValueError, match="one finite number for each reward"):
    objectives.group_advantage(estimator)([group([1, 2])])


def test_a_batch_of_groups_is_not_taken_for_one_group():
  with pytest.raises(ValueError, match="one group"):
    grpo(np.eye(2))


@pytest.mark.parametrize("penalty", [1, 5, 20])
def test_dividing_by_the_deviation_erases_the_error_penalty(penalty):
  assert_allclose(grpo([1, 1, -penalty, -penalty]), [0.866, 0.866, -0.866, -0.866], atol=1e-4)


def push_to_answer(estimator, penalty):
  """Returns (success rate, chance of answering) -> expected gradient on the logit of answering.

  It enumerates every group of 8 by its counts of right, wrong and abstaining episodes.
  """
  counts = [c for c in itertools.product(range(9), repeat=3) if sum(c) == 8]
  ways = np.array([math.factorial(8) / math.prod(map(math.factorial, c)) for c in counts])
  advantages = np.array([estimator(np.repeat([1, -penalty, 0], c)) for c in counts])
  answered = np.array([np.repeat([1, 1, 0], c) for c in counts])

  def push(success, answer):
    chances = np.array([answer * success, answer * (1 - success), 1 - answer])
    probability = ways * np.prod(chances ** np.array(counts), axis=1)
    return probability @ np.mean(advantages * (answered - answer), axis=1)

  return push


@pytest.mark.parametrize(
  "estimator, penalty, break_even",
  [
    (dr_grpo, 1, 0.5),
    (dr_grpo, 2, 0.6667),
    (dr_grpo, 5, 0.8333),
    (dr_grpo, 10, 0.9091),
    (dr_grpo, 20, 0.9524),
    (grpo, 5, 0.682),
    (grpo, 10, 0.710),
  ],
)
def test_the_success_rate_at_which_answering_starts_to_pay(estimator, penalty, break_even):
  push = push_to_answer(estimator, penalty)
  assert push(break_even - 5e-4, 0.5) < 0 < push(break_even + 5e-4, 0.5)


def test_clipped_grpo_bounds_a_lone_outlier_and_leaves_the_rest():
  # One 1 among fifteen 0s has the mean 1/16 and the deviation 1/4.
  for limit, top in ((2.0, 2.0), (math.inf, 3.75)):
    for sign in (1, -1):
      (found,) = clipped_grpo(limit=limit)([group([sign] + [0] * 15)])
      assert_allclose([sign * x[0] for x in found], [top] + [-0.25] * 15, atol=1e-4)
  with pytest.raises(ValueError, match="limit must be above 0"):
    clipped_grpo(limit=0.0)
