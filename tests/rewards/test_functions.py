import asyncio
import functools
import math

import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm.errors import UserError
from rl_lm.rewards import make_reward
from rl_lm.types import Outcome, Score
from tests.rewards.episodes import episode, group, totals


def keywords_for(episodes):
  seen = {}

  def reward(**kwargs):
    seen.update(kwargs)
    return [0] * len(episodes)

  make_reward(reward)(episodes)
  return seen


def test_trl_keywords_for_text():
  fields = {"prompt": "raw", "completion": "gold", "level": 3, "answer": 18}
  seen = keywords_for(group("a", "b", fields=fields, version=7))
  assert seen.pop("trainer_state").global_step == 7
  assert callable(seen.pop("log_metric")) and callable(seen.pop("log_extra"))
  assert seen == {
    "prompts": ["Q", "Q"],
    "completions": ["a", "b"],
    "completion_ids": [[5, 6, 2], [5, 6, 2]],
    "level": [3, 3],
    "answer": [18, 18],
  }


def test_trl_keywords_for_chat_are_copies():
  chat = ({"role": "user", "content": "Q"},)
  seen = keywords_for(group("a", prompt=chat))
  assert seen["prompts"] == [list(chat)] and seen["answer"] == ["18"]
  assert seen["completions"] == [[{"role": "assistant", "content": "a"}]]
  seen["prompts"][0][0]["content"] = "changed"
  assert chat[0]["content"] == "Q"


def test_function_gets_only_the_keywords_it_names():
  def scaled(completions, level, scale=1):
    return (scale * n * len(text) for text, n in zip(completions, level, strict=True))

  reward = make_reward(functools.partial(scaled, scale=10))
  assert totals(reward(group("a", "bb", fields={"level": 3}))) == [30, 60]
  assert reward.name == "scaled"
  assert "'level', which is not a column" in reward(group("a"))[0].error


def test_function_that_cannot_be_called_is_refused_at_once():
  with pytest.raises(UserError, match=r"takes \(text, gold\).*completions"):
    make_reward(lambda text, gold: 1.0)


def test_logged_numbers_become_parts():
  def logs(completions, log_metric, log_extra):
    log_metric("rate", 0.25)
    log_metric("rate", 0.75)
    log_extra("length", [1, 2])
    log_extra("parsed", ["x", "y"])
    return [0, 1]

  assert make_reward(logs)(group("a", "bb"))[1].parts == {"logs": 1, "rate": 0.5, "length": 2}


def test_async_reward_keeps_one_loop_even_inside_a_running_one():
  loops = set()

  class Judge:
    async def __call__(self, completions, **kwargs):
      await asyncio.sleep(0)
      loops.add(asyncio.get_running_loop())
      return [len(text) for text in completions]

  reward = make_reward(Judge())

  async def notebook_cell():
    return reward(group("abc"))

  assert totals(reward(group("abc"))) == totals(asyncio.run(notebook_cell())) == [3]
  assert len(loops) == 1


def test_native_reward_returns_scores_or_floats():
  def native(episodes):
    return [Score(2, {"style": 1}, Outcome.WRONG), 0.5, Score(None, error="judge is down")]

  first, second, third = make_reward(native)(group("a", "b", "c"))
  assert first == Score(2, {"native": 2, "style": 1}, Outcome.WRONG)
  assert second == Score(0.5, {"native": 0.5})
  assert third.total is None and "judge is down" in third.error


@pytest.mark.parametrize("form", [tuple, np.array, jnp.array, lambda v: [np.bool_(x) for x in v]])
def test_numeric_containers(form):
  scores = make_reward(lambda completions: form([1, 0]))(group("a", "b"))
  assert totals(scores) == [1, 0] and type(scores[0].total) is float


@pytest.mark.parametrize(
  "bad",
  [None, math.nan, -math.inf, 1e300, "1", [1], 1j, Score(math.nan), Score(1, per_token=np.ones(2))],
)
def test_bad_value_is_never_a_number_and_spares_the_rest(bad):
  episodes = [*group("a", "b", "c"), episode("d", id="train.jsonl:4")]
  scores = make_reward(lambda completions: [-1, -1, -0.5, bad])(episodes)
  assert totals(scores) == [-1, -1, -0.5, None]
  assert "train.jsonl:4" in scores[3].error


@pytest.mark.parametrize(
  ("function", "cause"),
  [
    (lambda completions: 1 / 0, "ZeroDivisionError"),
    (lambda completions: [1] * 3, "3 values for 2"),
    (lambda completions: None, "returned None"),
    (lambda completions: np.float32(1), "returned 1.0"),
    (lambda completions: {0: 1, 1: 1}, "Return a list"),
  ],
)
def test_failed_call_invalidates_its_group(function, cause):
  scores = make_reward(function)(group("a", "b"))
  assert totals(scores) == [None, None]
  assert all(cause in s.error and "rows:1" in s.error and s.outcome is None for s in scores)
