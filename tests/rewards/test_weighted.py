import math

import numpy as np
import pytest

from rl_lm.errors import UserError
from rl_lm.rewards import ABSTENTION, make_reward
from rl_lm.types import Outcome, Score
from tests.rewards.episodes import group, totals


def test_weighted_text(tmp_path):
  (tmp_path / "my.py").write_text(
    "def brevity(completions, **kwargs):\n  return [-len(text) for text in completions]"
  )
  reward = make_reward(f"math, 0.25 * {tmp_path}/my.py:brevity")
  assert reward(group("18")) == [Score(0.5, {"math": 1, "brevity": -2}, Outcome.CORRECT)]
  assert (reward.name, reward.needs_answer) == ("math, 0.25*brevity", True)
  assert not make_reward(f"{tmp_path}/my.py:brevity").needs_answer


def test_list_keeps_every_part_and_the_first_outcome():
  reward = make_reward(
    [lambda completions: [3], ("ternary", 2), (lambda episodes: [Score(5, outcome="wrong")], -1)]
  )
  parts = {"lambda": 3, "ternary": 0, "lambda_3": 5}
  assert reward(group(ABSTENTION)) == [Score(-2, parts, Outcome.ABSTAIN)]
  assert make_reward(reward).needs_answer


def test_one_failed_term_invalidates_the_episode():
  reward = make_reward(["math", lambda completions: [None, 1]])
  assert totals(reward(group("18", "18"))) == [None, 2]


def test_none_means_not_applicable_only_on_request_and_for_a_whole_group():
  def totals_with(values, *others, **options):
    return totals(make_reward([*others, lambda completions: values], **options)(group("18", "1")))

  assert totals_with([None, None], "math") == [None, None]
  assert totals_with([None, None], "math", allow_none=True) == [1, 0]
  assert totals_with([None, -1], "math", allow_none=True) == [None, -1]
  assert totals_with([math.nan] * 2, "math", allow_none=True) == [None, None]
  assert totals_with([None, None], allow_none=True) == [None, None]


def test_per_token_rewards_are_weighted():
  def dense(episodes):
    return [Score(0, per_token=np.array([1, 0, 2]))]

  (score,) = make_reward([(dense, 2), "math", (dense, 0.5)])(group("18"))
  assert score.per_token.tolist() == [2.5, 0, 5]


def test_math_ignores_the_chosen_checker_and_format():
  reward = make_reward("math, binary", checker="exact", answer_format="tags")
  assert reward(group("#### 18"))[0].parts == {"math": 1, "binary": 0}


@pytest.mark.parametrize(
  ("spec", "options", "message"),
  [
    ("ternery", {}, "reward.name.*Did you mean 'ternary'"),
    ("", {}, "reward.name is empty"),
    ("math*0.2", {}, "weight first"),
    ("nan*math", {}, "finite"),
    ([("math", "2")], {}, "finite"),
    ([0.5], {}, "not a reward"),
    ("absent.py:reward", {}, "cannot load"),
    ("ternary", {"error_penalty": -1}, "reward.error_penalty"),
    ("ternary", {"error_penalty": math.nan}, "reward.error_penalty"),
    ("ternary", {"answer_format": "tag"}, "reward.answer_format.*'tags'"),
    ("ternary", {"checker": "integr"}, "reward.checker.*'integer'"),
  ],
)
def test_mistakes_name_the_key(spec, options, message):
  with pytest.raises(UserError, match=message):
    make_reward(spec, **options)
