import json
import types
from pathlib import Path

import numpy as np
import pytest
from ml_collections import ConfigDict

import rl_lm
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.judge_options import judge_section
from rl_lm.model.tokenizer import Tokenizer, byte_tokenizer
from rl_lm.recipes.outer_prefix import store
from rl_lm.recipes.outer_prefix.cutting import Cutter, step_means, steps_before_largest_fall
from rl_lm.recipes.outer_prefix.source import PrefixedSource
from rl_lm.recipes.outer_prefix.writer import token_entropies
from rl_lm.rewards.judges import Failure, Reply
from rl_lm.rollout.seams import Stateful
from rl_lm.rollout.sources import UniformSource
from rl_lm.types import Example
from tests.commands.conftest import read_lines, small_config
from tests.helpers import episode, plain_logprobs, tiny_card, tiny_run
from tests.rewards.judges.server import serving

BYTES = tiny_card().tokenizer


def steps(text, tokenizer=BYTES, **options):
  tokens, ends = Cutter(**options).split(text, tokenizer)
  return [tokenizer.decode(step) for step in np.split(tokens, ends[:-1])]


def test_the_cut_is_before_the_largest_fall_and_the_first_of_equals():
  assert steps_before_largest_fall([1.2, 1.5, 0.6, 0.5, 0.1]) == 2
  assert steps_before_largest_fall([1.0, 0.5, 0.0]) == 1
  assert steps_before_largest_fall([0.0, 0.5, 0.6]) == 2  # Nothing falls.
  assert step_means(np.array([1.039721, 0, 3]), [2, 3]) == pytest.approx([0.519860, 3], abs=1e-6)


def test_the_random_cut_takes_any_step_but_the_last():
  kept = {Cutter("random").steps_to_keep([9, 0, 0, 0], (seed,)) for seed in range(40)}
  assert kept == {1, 2, 3}


@pytest.mark.parametrize(
  "expected",
  [
    ["Pi is 3.14.", " Twice that is 6.28.\n", "Done."],
    ["\n\nFirst\n", "\n1. Add 12.", " Stop\n\n"],
    ["\u4e00\u3002", "\u4e8c"],
    ["One step."],
    [""],
  ],
)
def test_steps_end_at_lines_and_full_stops_and_are_never_blank(expected):
  assert steps("".join(expected)) == expected


def test_steps_end_between_the_policys_tokens():
  joining = Tokenizer(byte_tokenizer().backend.train_new_from_iterator([";+"], 258))
  assert steps("9;+6;+2", step_end=";") == ["9;", "+6;", "+2"]
  assert steps("9;+6;+2", joining, step_end=";") == ["9;+", "6;+", "2"]


@pytest.mark.parametrize(
  ("prefix", "fault"),
  [
    ("x" * 15, None),
    ("x" * 16, "no_room"),
    ("#### Step one\n", None),
    ("so\n#### 7\n", "final_answer"),
    ("\\boxed{7}.", "final_answer"),
    ("The answer is 7", "final_answer"),
    ("a<|end|>b", "special_token"),
  ],
)
def test_unusable_prefixes_are_dropped(prefix, fault):
  assert Cutter(limit=20).fault(prefix, BYTES) == fault


def test_entropy_is_of_the_distribution_before_each_token_at_temperature_one():
  run, context, tokens = tiny_run(temperature=0.5), [5, 6, 7], [8, 9, 10, 11]
  logprobs = plain_logprobs(run.decoder, run.params["policy"], context, tokens)
  (found,) = token_entropies(run, [episode(context, tokens)])
  np.testing.assert_allclose(found, -(np.exp(logprobs) * logprobs).sum(-1), atol=1e-5)


def test_the_coin_is_tossed_for_each_visit_and_leaves_the_order_alone():
  inner = UniformSource([Example(str(n), "?") for n in range(10)])
  source, heads = PrefixedSource(inner, lambda example: "So", 0.2), []
  for step in range(200):
    drawn = source.examples(10, run := types.SimpleNamespace(seed=0, step=step))
    assert [e.id for e in drawn] == [e.id for e in inner.examples(10, run)]
    heads.append([bool(e.prefix) for e in sorted(drawn, key=lambda e: e.id)])
  assert np.mean(heads) == pytest.approx(0.2, abs=0.02)
  assert np.abs(np.mean(heads, axis=0) - 0.2).max() < 0.1


def test_the_source_keeps_state_only_if_the_one_inside_does():
  inner = types.SimpleNamespace(get_state=lambda: 3, set_state=print, snapshot_state=list)
  assert PrefixedSource(inner, str, 0.2).snapshot_state is list
  assert PrefixedSource(inner, str, 0.2).get_state() == 3
  assert isinstance(PrefixedSource(inner, str, 0.2), Stateful)
  assert not isinstance(PrefixedSource(UniformSource([]), str, 0.2), Stateful)


class Weak:
  """Scripted by the first digit of the prompt."""

  asked: list[str] = []  # noqa: RUF012

  def generate(self, prompts, **options):
    Weak.asked += prompts
    odd = {"0": Reply("one"), "1": Reply("A: 2\nb"), "2": Failure("No."), "3": Reply("abcdefg\nh")}
    return [odd.get(prompt[0], Reply(f"{prompt[0]}\nb\nc\nd")) for prompt in prompts]


@pytest.fixture
def config(tmp_path, monkeypatch):
  monkeypatch.setattr(Weak, "asked", [])
  monkeypatch.chdir(tmp_path)
  config = small_config(tmp_path).unlock()
  config.recipe, config.outer_prefix = "outer_prefix", ConfigDict({"probability": 0.5})
  config.weak = ConfigDict(judge_section(factory=f"{__name__}:Weak"))
  config.optimizer.measure_spectrum_every = 0
  return config


def weights(workdir):
  return Path(workdir, "hf/model.safetensors").read_bytes()


def stored(workdir):
  rows = (row for part in Path(workdir).glob("prefixes/*/*.jsonl") for row in read_lines(part))
  return {row["example"]: row for row in rows}


def test_probability_zero_is_plain_grpo_bit_for_bit(config):
  rl_lm.train(changed(config, {"outer_prefix.probability": 0.0}), "zero")
  rl_lm.train(changed(config, {"recipe": "rlvr"}), "plain")
  assert weights("zero") == weights("plain") and not Weak.asked


def test_a_run_builds_what_it_uses_and_logs_the_kinds_apart(config):
  config.outer_prefix.probability, config.rl.steps, steps = 1.0, 3, []
  rl_lm.train(config, "run", annotators=[lambda episodes, run: steps.append(episodes) or {}])
  (summary,) = (json.loads(p.read_text()) for p in Path("run").glob("prefixes/*/summary.json"))
  assert summary["kept"] == 2
  assert summary["dropped"] == {"failed": 1, "final_answer": 1, "no_room": 1, "one_step": 1}
  rows = stored("run")
  for row in (row for row in rows.values() if not row["dropped"]):
    falls = -np.diff(row["entropies"])
    assert len(falls) == 3 and row["prefix"] == row["solution"][: 2 * (falls.argmax() + 1)]

  for line, episodes in zip(read_lines(Path("run/metrics.jsonl")), steps, strict=True):
    for e in episodes:
      row = rows[e.example.id]
      assert e.example.prefix == ("" if row["dropped"] else row["prefix"])
      # In the context it has no loss, no ratio and no share of the token count.
      assert BYTES.decode(e.context) == e.example.prompt + e.example.prefix
      assert e.text == BYTES.decode([*BYTES.encode(e.example.prefix), *e.tokens])
      assert len(e.example.prefix) + len(e.tokens) <= 8
    assert line["completion_tokens"] == sum(len(e.tokens) for e in episodes)
    assert line["prefixed/share"] == np.mean([bool(e.example.prefix) for e in episodes])
    for kind in ("prefixed", "plain"):
      own = [e for e in episodes if bool(e.example.prefix) == (kind == "prefixed")]
      assert (f"{kind}/reward" in line) == bool(own)
      if own:
        entropy = np.concatenate([e.columns["sampler_entropy"] for e in own]).mean()
        assert line[f"{kind}/entropy"] == pytest.approx(entropy)
        assert line[f"{kind}/reward"] == pytest.approx(np.mean([e.score.total for e in own]))


def test_a_stale_run_that_is_given_more_steps_scores_with_its_starting_policy(config):
  config.rollout.max_staleness, config.outer_prefix.probability = 1, 0.9
  config.rollout.prompts_per_step, config.rl.steps = 1, 6
  rl_lm.train(config, "whole")
  rl_lm.train(changed(config, {"rl.steps": 1}), "parts")
  assert 0 < len(stored("parts")) <= 2 < len(stored("whole"))
  rl_lm.train(config, "parts")
  assert stored("parts") == stored("whole") and weights("parts") == weights("whole")
  assert len(Weak.asked) == 2 * len(stored("whole"))


def test_the_weak_model_may_be_on_a_server(config):
  with serving() as server:
    server.answer = lambda request: {"choices": [{"text": "a\nb", "finish_reason": "stop"}]}
    weak = {"factory": "", "model": "weak", "url": server.url, "cache": "none"}
    keys = {"weak": weak, "outer_prefix.probability": 1.0, "rl.steps": 1, "data.eval": ""}
    keys["outer_prefix.max_tokens"] = 6
    rl_lm.train(changed(config, keys), "run")
  asked = [request.body for request in server.requests if "prompt" in request.body]
  assert [(body["temperature"], body["max_tokens"]) for body in asked] == [(0.4, 6)] * 2
  assert [line["completion"][:2] for line in read_lines(Path("run/samples.jsonl"))] == ["a\n"] * 8


def test_the_tiny_configs_local_model_gives_prefixes_to_train_on(config):
  tiny = rl_lm.load_config("outer_prefix:tiny")
  config.weak, config.outer_prefix = tiny.weak, tiny.outer_prefix
  rl_lm.train(changed(config, {"outer_prefix.probability": 1.0, "data.eval": ""}), "run")
  lines = read_lines(Path("run/metrics.jsonl"))
  assert any(line["prefixed/share"] and line["grad_norm"] for line in lines)


def test_refills_get_prefixes_too(config):
  keys = {"outer_prefix.probability": 1.0, "rl.steps": 1}
  seen = []

  def refill_once(collect):
    return lambda examples, run: collect(seen.extend(run.more_examples(6, 1)) or examples, run)

  rl_lm.train(changed(config, keys), "run", collector=refill_once)
  assert {e.prompt for e in seen if e.prefix} == {"4+4=", "5+5="}


def test_a_build_goes_on_after_an_outage_and_other_settings_start_anew(tmp_path, monkeypatch):
  monkeypatch.setattr(store, "PART_SIZE", 8)
  examples = [Example(str(n), f"{n}?") for n in range(16)]
  written = {"prefix": "So", "dropped": None}
  failed = {"prefix": "", "dropped": "failed", "cause": "Down."}

  def build(down):
    kept = store.PrefixStore(tmp_path, {})
    todo = kept.missing(examples, retry=True)
    kept.fill(todo, lambda part: [failed if int(e.id) in down else written for e in part])
    return [int(e.id) for e in todo]

  with pytest.raises(UserError, match="failed on 5 of 8 prompts: Down"):
    build([2, 3, *range(11, 16)])
  assert store.PrefixStore(tmp_path, {}).missing(examples) == examples[8:]
  assert build([3]) == [2, 3, *range(8, 16)]
  assert build([3]) == [3]  # One that always fails stops nothing.
  other = store.PrefixStore(tmp_path, {"cut": "random"})
  assert other.missing(examples) == examples
  with pytest.raises(UserError, match=r"0 of 16 solutions .* 16 for one_step"):
    other.fill(examples, lambda part: [{"prefix": "", "dropped": "one_step"}] * 8)


@pytest.mark.parametrize(
  ("key", "value"),
  [
    ("outer_prefix.probability", 1.5),
    ("outer_prefix.temperature", -1.0),
    ("outer_prefix.max_tokens", 0),
    ("outer_prefix.room", 1.0),
    ("outer_prefix.cut", "entropi"),
    ("outer_prefix.step_end", "("),
  ],
)
def test_bad_options_are_refused_before_any_weights_load(config, monkeypatch, key, value):
  monkeypatch.setattr("rl_lm.commands.models.initial_params", lambda *_: pytest.fail("Loaded."))
  with pytest.raises(UserError, match=key):
    rl_lm.train(changed(config, {key: value}), "run")
