import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from ml_collections import ConfigDict

from rl_lm.data.packing import pack
from rl_lm.errors import UserError
from rl_lm.model.tokenizer import byte_tokenizer
from rl_lm.rewards.simple import Overlong
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seeds import Stream
from rl_lm.rollout.sources import UniformSource
from rl_lm.rollout.wrappers import resample_flat
from rl_lm.sampling import SamplingParams
from rl_lm.types import Example, Score
from tests.helpers import episode, tiny_run

EXAMPLE = Example("a:1", "Say something.")


@functools.cache
def uniform_policy():
  run = tiny_run()
  run.params = jax.tree.map(jnp.zeros_like, run.params)
  return run


def collector(sampling=None, **options):
  encode = PromptEncoder(uniform_policy().tokenizer)
  return GroupCollector(encode, sampling or SamplingParams(8), 3, None, **options)


def samples(collect, seed=0, step=0):
  run = uniform_policy()
  run.seed, run.step = seed, step
  return [tuple(e.tokens) for group in collect([EXAMPLE] * 2, run) for e in group]


def test_samples_differ_by_row_example_step_seed_and_use_and_otherwise_repeat():
  asked_twice = collector()
  everything = samples(asked_twice) + samples(asked_twice)
  everything += samples(collector(), step=1) + samples(collector(), seed=1)
  everything += samples(collector(stream=Stream.EVALUATION))
  assert len(set(everything)) == len(everything) == 30
  assert samples(collector()) == everything[:6]
  assert samples(asked_twice, step=1) == everything[12:18]


@pytest.mark.parametrize("cut", [{"top_k": 2}, {"top_p": 0.8}, {"temperature": 0.0}])
def test_a_cut_distribution_is_refused_for_training_only(cut):
  with pytest.raises(ValueError, match="whole distribution"):
    collector(SamplingParams(8, **cut))
  assert len(samples(collector(SamplingParams(8, **cut), stream=Stream.EVALUATION))) == 6


def test_observations_are_neither_trained_nor_graded():
  run = uniform_policy()
  script = jnp.array(run.tokenizer.encode("up;______down;___"))

  def follow(logits, previous, position):
    return jnp.where(jnp.arange(257) == script[position][:, None], 0.0, -jnp.inf)

  collect = collector(
    SamplingParams(17, stop_strings=(";",), processors=(follow,)),
    environment=lambda example, turns: " (ok) " if turns == ("up;",) else None,
    stream=Stream.EVALUATION,
  )
  ((first, *_),) = collect([EXAMPLE], run)
  assert run.tokenizer.decode(first.tokens) == "up; (ok) down;"
  assert run.tokenizer.decode(first.tokens[first.chosen]) == "up;down;"
  assert first.text == "down;"


def test_a_prefix_is_shared_context_that_is_graded_and_uses_up_the_limit():
  run = uniform_policy()
  prefixed, plain = collector()([dataclasses.replace(EXAMPLE, prefix="So, "), EXAMPLE], run)
  assert [len(e.tokens) for e in (*prefixed, *plain)] == [4, 4, 4, 8, 8, 8]
  for e in prefixed:
    assert run.tokenizer.decode(e.context) == "Say something.So, "
    assert e.text == "So, " + run.tokenizer.decode(e.tokens) and e.truncated
  shaping = Overlong(config=ConfigDict({"rollout": {"max_new_tokens": 8}}), buffer=2)
  assert shaping([prefixed[0], plain[0]]).tolist() == [-1, -1]
  ((batch, _),) = pack(prefixed, [1.0] * 3, 128)
  assert batch.weight.sum() == batch.mask.sum() == 12
  assert (batch.inputs == run.tokenizer.encode(",")[0])[batch.layout.episode < 0].sum() == 1
  with pytest.raises(UserError, match="prefix of 8 tokens leaves no room"):
    collector()([dataclasses.replace(EXAMPLE, prefix="12345678")], run)


def test_a_prefix_begins_the_first_turn_only():
  run, seen = uniform_policy(), []

  def only_stop(logits, previous, position):
    return jnp.where(jnp.arange(257) == run.tokenizer.encode(";")[0], 0 * logits, -jnp.inf)

  def environment(example, turns):
    seen.append(turns)
    return "ok" if len(turns) == 1 else None

  sampling = SamplingParams(17, stop_strings=(";",), processors=(only_stop,))
  collect = collector(sampling, environment=environment, stream=Stream.EVALUATION)
  ((first, *_),) = collect([dataclasses.replace(EXAMPLE, prefix="up")], run)
  assert seen[-1] == ("up;", ";") and first.text == ";"


def test_resampling_retries_only_flat_groups_and_stops_at_its_limit():
  asked = []

  def collect(examples, run):
    asked.append(examples)
    spread = {"mixed": True, "late": len(asked) > 1, "flat": False}
    return [[episode([1], [1], 0.7), episode([1], [1], 0.7 + spread[e])] for e in examples]

  groups = resample_flat(collect, retries=3)(["flat", "mixed", "late"], None)
  assert asked == [["flat", "mixed", "late"], ["flat", "late"], ["flat"], ["flat"]]
  assert [group[1].score for group in groups] == [Score(0.7), Score(1.7), Score(1.7)]


def test_each_epoch_uses_every_example_once_in_a_new_order():
  source, run, drawn = UniformSource(list(range(10))), uniform_policy(), []
  for run.step in range(5):
    drawn += source.examples(4, run)
  assert sorted(drawn[:10]) == sorted(drawn[10:]) == list(range(10))
  assert drawn[:10] != drawn[10:]


@pytest.mark.parametrize(
  ("prompt", "options", "expected"),
  [
    ("Q", {}, "[user]Q[assistant]"),
    ("Q", {"chat": False}, "Q"),
    ("Q", {"chat": False, "system_prompt": "S", "instruction": "I"}, "S\n\nQ\n\nI"),
    ("Q", {"system_prompt": "S", "instruction": "I"}, "[system]S[user]Q\n\nI[assistant]"),
    (
      [{"role": "system", "content": "own"}, {"role": "user", "content": "Q"}],
      {"chat": False, "system_prompt": "S", "instruction": "I"},
      "[system]own[user]Q\n\nI[assistant]",
    ),
  ],
)
def test_prompt_wording(prompt, options, expected):
  tokenizer = byte_tokenizer()
  tokenizer.backend.chat_template = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
  )
  encode, example = PromptEncoder(tokenizer, **options), Example("a:1", prompt)
  assert tokenizer.decode(encode(example)) == tokenizer.decode(encode(example)) == expected
