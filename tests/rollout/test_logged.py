import functools

import numpy as np
import pytest
import tokenizers
import transformers

from rl_lm.errors import UserError
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.objectives.token_advantages import TokenRewards
from rl_lm.rewards import make_reward
from rl_lm.rewards.simple import none
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.logged import logged
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.sampling import SamplingParams
from rl_lm.types import Example, Outcome
from tests.helpers import picked, plain_logprobs, tiny_run

shared_run = functools.cache(tiny_run)


def replay(*rows, limit=20, reward="math", logprobs=False, **options):
  run = shared_run()
  plain = GroupCollector(
    PromptEncoder(run.tokenizer), SamplingParams(limit), 8, make_reward(reward)
  )
  examples = [Example(f"log:{n}", "ask", row.get("answer"), row) for n, row in enumerate(rows, 1)]
  collect = logged(plain, logprobs=logprobs, **options)
  collect.check_examples(examples)
  return [episode for (episode,) in collect(examples, run)]


def written(episode):
  return shared_run().tokenizer.decode(episode.tokens, keep_special=True)


def test_a_row_becomes_one_episode_with_its_text_as_it_was():
  rows = [{"response": " 007\n", "reward": "-1.5"}, {"completion": "", "reward": "TRUE"}]
  rows += [{"response": "cut", "reward": False, "truncated": True}, {"response": 5, "reward": None}]
  episodes = replay(*rows)
  assert list(map(written, episodes)) == [" 007\n<|end|>", "<|end|>", "cut", "5<|end|>"]
  assert [e.score.total for e in episodes] == [-1.5, 1, 0, None]
  assert [e.truncated for e in episodes] == [False, False, True, False]
  assert all(e.off_policy and e.chosen.all() for e in episodes)


def test_columns_may_be_nested():
  row = {"model": {"solution": "ab", "is_correct": True}, "reward": 9}
  (episode,) = replay(row, response_field="model.solution", reward_field="model.is_correct")
  assert (episode.text, episode.score.total) == ("ab", 1)


def test_without_rewards_the_whole_response_is_graded_even_if_it_is_cut(caplog):
  rows = ({"response": f"It must be {n}", "answer": "7"} for n in (7, 8))
  right, wrong = replay(*rows, limit=5)
  assert (right.score.outcome, wrong.score.outcome) == (Outcome.CORRECT, Outcome.WRONG)
  assert (written(right), right.truncated) == ("It mu", True)
  assert caplog.text.count("cut at rollout.max_new_tokens") == 1


@pytest.mark.parametrize(
  ("limit", "rewards"), [(20, [0, 0, 2, 0, 0, 0, 5]), (6, [0, 0, 2, 0, 0, 5]), (4, [0, 0, 7, 0])]
)
def test_other_roles_are_observations_and_each_turn_may_have_a_reward(limit, rewards):
  said = [("assistant", "ab"), ("user", "??"), ("assistant", "c"), ("user", "bye")]
  messages = [{"role": role, "content": text} for role, text in said]
  (episode,) = replay({"response": messages, "reward": [2, 5]}, limit=limit)
  assert episode.chosen.tolist() == [1, 1, 1, 0, 0, 1, 1][:limit]
  assert episode.turns.tolist() == [0, 0, 0, 0, 0, 1, 1][:limit]
  assert (episode.text, episode.score.total) == ("c", 7)
  assert TokenRewards()([[episode]])[0][0].tolist() == rewards


def test_turns_get_the_templates_end_token_and_no_leading_space():
  symbols = ["<eos>", "<end>", "▁", "4", "2", "?", ":"]
  model = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, []))
  model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
  backend = transformers.PreTrainedTokenizerFast(tokenizer_object=model, eos_token="<eos>")
  backend.add_tokens("<end>", special_tokens=True)
  backend.chat_template = (
    "{% for m in messages %}:{{ m.content }}<end>{% endfor %}{{ ':' * add_generation_prompt }}"
  )
  plain = GroupCollector(PromptEncoder(Tokenizer(backend, [1])), SamplingParams(20), 1, None)
  said = [("assistant", "42"), ("user", "?"), ("assistant", "2")]
  row = {"response": [{"role": role, "content": text} for role, text in said], "reward": 1}
  ((episode,),) = logged(plain, logprobs=False)([Example("1", "?", fields=row)], shared_run())
  assert [symbols[i] for i in episode.tokens[episode.chosen]] == ["4", "2", "<end>", "2", "<end>"]


def test_the_policy_stands_in_for_the_sampler():
  run, (episode,) = shared_run(), replay({"response": "abc", "reward": 1}, logprobs=True)
  expected = plain_logprobs(run.decoder, run.params["policy"], episode.context, episode.tokens)
  logprob, entropy = picked(expected, episode.tokens), -(np.exp(expected) * expected).sum(-1)
  np.testing.assert_allclose(list(episode.columns.values()), [logprob, entropy], atol=1e-5)


GOOD = {"response": "a", "reward": 1}


@pytest.mark.parametrize(
  ("rows", "options", "message"),
  [
    ([GOOD, {"reply": "a", "reward": 1}], {}, "log:2 has no 'response' or 'completion'.*reply"),
    ([GOOD | {"response": {"text": "a"}}], {}, "must be valid text"),
    ([GOOD | {"response": "\ud83d"}], {}, "must be valid text"),
    ([GOOD | {"response": [{"role": "user", "content": "a"}]}], {}, "first is the assistant's"),
    ([GOOD, GOOD | {"reward": "good"}], {}, "log:2: the reward 'reward' is 'good'"),
    ([GOOD | {"reward": "inf"}], {}, "finite number"),
    ([GOOD | {"reward": [1, 2]}], {}, "each of the 1 turn"),
    ([GOOD | {"reward": ""}], {}, "blank in every row"),
    ([GOOD, {"response": "a"}], {}, "only one has the column 'reward'"),
    ([{"response": "a"}], {}, "neither a reward nor a gold answer"),
    ([{"response": "a"}], {"reward": none}, "has no column 'reward'"),
  ],
)
def test_bad_rows_are_named(rows, options, message):
  with pytest.raises(UserError, match=message):
    replay(*rows, **options)
