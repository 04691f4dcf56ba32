"""RLSF's formulas, its decoding against a plain forward pass, and its two ways to train."""

import dataclasses
import json
import shutil
import types

import numpy as np
import pytest
import safetensors.numpy
from scipy.special import softmax

import rl_lm
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.evaluation.calibration import Calibration, auroc, expected_calibration_error
from rl_lm.recipes.rlsf import preferences, spans
from rl_lm.recipes.rlsf.collectors import ScaledReward, scaled, self_pairs
from rl_lm.recipes.rlsf.decoding import CotDecoding, Trace, confidence
from rl_lm.rewards.reward_model import RewardModel
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.scoring import score_groups
from rl_lm.sampling import Completion, SamplingParams
from rl_lm.sampling.logits import top_tokens
from rl_lm.types import Episode, Example, Score
from tests import warm_starts
from tests.commands.conftest import assert_trained
from tests.helpers import plain_logprobs, tiny_card, tiny_run

TOKENIZER = tiny_card().tokenizer
(STOP,) = TOKENIZER.stop_ids


def test_confidence_is_the_mean_gap_between_the_two_likeliest_tokens():
  def of(logits):
    return confidence(np.asarray(top_tokens(np.float32(logits), 2)[1]))

  assert of([[2, 1, 0], [0, 0, 4]]) == pytest.approx((0.4205 + 0.9470) / 2, abs=1e-4)
  assert of([[52, 51, 50], [-9, -9, -5]]) == pytest.approx(0.6838, abs=1e-4)
  assert of([[1, 1, 1], [3, 3, 3]]) == 0 and of([[0, 99, 0], [99, 0, 0]]) == 1


def test_pairs_and_their_rewards():
  found = [0.9, 0.55, 0.2, 0.6]
  assert preferences.ranked_pairs(found, 0.01) == [(0, 1), (0, 2), (0, 3), (1, 2), (3, 1), (3, 2)]
  assert (3, 1) not in preferences.ranked_pairs(found, 0.06)
  assert preferences.ranked_pairs(found, 0.01, only_extremes=True) == [(0, 2)]
  assert preferences.ranked_pairs([0.5, 0.505], 0.01, only_extremes=True) == []
  rewards = [scaled(score, 0.2, 0.9) for score in (*found, -5, 5)]
  assert rewards == pytest.approx([1, 0, -1, 1 / 7, -1, 1])


def test_every_prompt_counts_equally_and_dpo_reads_the_sampled_ids():
  a, b, c = (Trace([token, STOP], "not these ids", False) for token in (1, 2, 3))
  ranked = [(Example("1", "x", "gold"), [(a, b), (a, c), (b, c)]), (Example("2", "y"), [(c, a)])]
  examples = preferences.balanced(ranked)
  assert {example.answer for example in examples} == {None}
  replay = self_pairs(sampler(), config=rl_lm.load_config("rlsf_dpo"))
  groups = replay(examples, types.SimpleNamespace(version=0))
  assert [(g[0].example.id, g[0].tokens[0], g[1].tokens[0]) for g in groups] == [
    *[("1", 1, 2), ("1", 1, 3), ("1", 2, 3)],
    *[("2", 3, 1)] * 3,
  ]
  assert all([episode.score.total for episode in group] == [1, 0] for group in groups)


def test_calibration():
  sure, right = [0.95, 0.85, 0.92, 0.35, 0.32], [1, 1, 0, 0, 1]
  assert expected_calibration_error(sure, right) == pytest.approx(0.27)
  # 0 and 0.1 share the first bin, and 0.3 is in the third: (|1 - 0.1| + |1 - 0.55| + 1) / 5.
  assert expected_calibration_error([0, 0.1, 0.25, 0.3, 1], [1, 0, 1, 0, 0]) == pytest.approx(0.47)
  assert auroc([0.1, 0.5, 0.5], [0, 0, 1]) == 0.75 and auroc([0.1, 0.5], [1, 1]) is None

  def group(total, metrics):
    nothing = np.zeros(0)
    return [Episode(Example("", ""), (), *[nothing] * 3, score=Score(total), metrics=metrics)]

  groups = [group(total, {"confidence": c}) for c, total in zip(sure, right, strict=True)]
  groups += [group(1.0, {}), group(None, {"confidence": 1.0})]
  figures = Calibration(config=rl_lm.load_config("rlsf"))
  assert figures(groups, None) == pytest.approx(
    {"ece": 0.27, "auroc": 0.5, "with_confidence": 5 / 6}
  )
  assert figures(groups[-2:], None) == {"ece": None, "auroc": None, "with_confidence": 0}


def marked(text, span):
  return span and f"{text[: span[0]]}[{text[slice(*span)]}]{text[span[1] :]}"


@pytest.mark.parametrize(
  ("text", "opening", "closing", "expected"),
  [
    ("#### 1\n#### 2.5.\nBye", "####", "", "#### 1\n#### [2.5].\nBye"),
    ("Answer:\n 7", "Answer:", "", "Answer:\n [7]"),
    (r"\boxed{\frac{1}{2}\}} }", r"\boxed{", "}", r"\boxed{[\frac{1}{2}\}]} }"),
    ("<a> 4 </a>.", "<a>", "</a>", "<a> [4] </a>."),
    ("**1** or **2**", "**", "**", "**1** or **[2]**"),
    ("<a>4", "<a>", "</a>", None),
    ("#### ", "####", "", None),
    ("4", "####", "", None),
  ],
)
def test_a_delimited_answer(text, opening, closing, expected):
  assert marked(text, spans.delimited(text, opening, closing)) == expected


@pytest.mark.parametrize(
  ("text", "continuation", "expected"),
  [
    ("8 + 0 = 8, not 18 or 8.5", " 8. And 18", "8 + 0 = [8], not 18 or 8.5"),
    ("It is $1,200.", ":\n**$1,200**", "It is $[1,200]."),
    ("She has 3 eggs", " She has 3 eggs.", "She has [3] eggs"),
    ("14 after 2 days", " 2 * 7 = 14.", "[14] after 2 days"),
    ("14 after 2 days", " 14 in 2 days", None),
    ("1,000 or 100", " $1000.0.", "[1,000] or 100"),
    ("x is -5, as 0-5", " -5", "x is [-5], as 0-5"),
    ("2x, not 12x or 2", " 2x.", "[2x], not 12x or 2"),
    ("She has 72.", " that she sold 72 clips", "She has [72]."),
    ("x = 1/2", r" $\boxed{1/2}$.", "x = [1/2]"),
    ("A fits. And so", " A", "[A] fits. And so"),
    ("答案是18个", "18。", "答案是[18]个"),
    ("It is 18", " 8", None),
    ("It is 18", " .", None),
  ],
)
def test_an_answer_found_by_the_cue(text, continuation, expected):
  assert marked(text, spans.matched(text, continuation)) == expected


def test_a_span_takes_every_token_that_it_touches():
  pieces = ["So", " 1", "8.", " Yes"]
  assert spans.token_span(pieces, (3, 5), "".join) == slice(1, 3)
  assert spans.token_span(pieces, (0, 2), "".join) == slice(0, 1)
  assert spans.token_span(TOKENIZER.encode("é=π!"), (2, 3), TOKENIZER.decode) == slice(3, 5)


def sampler(reward=None, limit=40, **sampling):
  sampling = SamplingParams(limit, **{"stop_ids": (STOP,)} | sampling)
  return GroupCollector(PromptEncoder(TOKENIZER), sampling, 1, reward)


class Script:
  """A handle whose model writes these traces. At a digit d, p1 - p2 is d / 10, and elsewhere 1."""

  tokenizer, version = TOKENIZER, 0

  def __init__(self, *texts):
    self.traces = [(*TOKENIZER.encode(text), STOP) for text in texts]

  def score(self, reward, groups, count):
    return score_groups(reward, groups)

  def generate(self, requests, sampling, model):
    assert sampling.temperature == 0
    return [self.answer(request, sampling) for request in requests]

  def answer(self, request, sampling):
    firsts, asked = [trace[0] for trace in self.traces], TOKENIZER.decode(request.prompt)
    tokens = self.traces[firsts.index(request.forced[0]) if request.forced else 0]
    if asked.endswith(" so"):
      tokens = TOKENIZER.encode(f" {asked.split()[1]}.")  # It repeats the trace's second word.
    cut, tokens = len(tokens) > sampling.max_new_tokens, tokens[: sampling.max_new_tokens]
    texts = [TOKENIZER.decode([token]) for token in tokens]
    gaps = np.array([int(text) / 10 if text.isdigit() else 1 for text in texts])
    top = np.array([firsts]), np.stack([1 + gaps, 1 - gaps], 1) / 2
    if sampling.max_new_tokens == 1:
      top = top[0], np.full(top[0].shape, 0.1)
    return Completion(np.array(tokens), *[None] * 5, cut, *top)


def test_cot_decoding_answers_with_the_surest_trace():
  def reward(episodes):
    return [Score(float(episode.text.endswith(("68", "3")))) for episode in episodes]

  run = Script("a 9 #42", "", "b 1 #68", "c 9", "d #3", "e #9" + "." * 40, "\n#9")
  decode = CotDecoding(sampler(reward, stop_strings=("\n",)), branches=7, opening="#")
  (traces,) = decode.traces([example := Example("1", "Q")], run)
  assert [trace.text[0] for trace in traces] == list("abcde")
  assert [trace.confidence for trace in traces] == pytest.approx([0.3, 0.7, None, 0.3, None])
  run.traces[4] = (*TOKENIZER.encode("d #13"), STOP)
  ((best,),) = decode([example], run)
  assert best.text == "b 1 #68" and best.score.total == 1 and not best.off_policy
  assert best.metrics == pytest.approx(
    {"confidence": 0.7, "cot/greedy_reward": 0, "cot/ranking": 0.5}
  )
  ((greedy,),) = CotDecoding(sampler(), opening="?")([example], run)
  assert greedy.text == "a 9 #42" and not greedy.metrics


def test_the_cue_scores_the_answer_where_it_stands_in_the_trace():
  run = Script("a 24 9", "b 7 77 1", "c 5 " + "x" * 30)
  (traces,) = CotDecoding(sampler(), cue=" so", answer_tokens=4).traces([Example("1", "Q")], run)
  assert [trace.answer for trace in traces] == ["24", "7", None]
  assert [trace.confidence for trace in traces] == pytest.approx([0.3, 0.7, None])


def test_traces_are_those_of_a_plain_forward_pass_on_any_mesh():
  run, example = tiny_run(mesh=(1, 1, 2)), Example("1", "Why?")
  context, params = TOKENIZER.encode("Why?"), run.params["policy"]
  collect = sampler(limit=4, temperature=0.5, stop_ids=())

  def probs(tokens):
    return softmax(np.asarray(plain_logprobs(run.decoder, params, context, tokens)), axis=-1)

  decode, written, generate = CotDecoding(collect, branches=3, cue=""), [], run.generate
  run.generate = lambda *arguments: written.append(generate(*arguments)) or written[-1]
  (traces,) = decode.traces([example], run)
  assert [trace.tokens[0] for trace in traces] == np.argsort(-probs([0])[0])[:3].tolist()
  for trace, done in zip(traces, written[1], strict=True):
    plain = probs(trace.tokens)
    assert trace.tokens[1:] == plain.argmax(-1)[1:].tolist()
    np.testing.assert_allclose(done.top_probs, -np.sort(-plain)[:, :2], rtol=1e-4)


def tiny(name, **changes):
  return changed(rl_lm.load_config(f"{name}:tiny"), {"mesh.data": 1, **changes})


def read(path):
  return [json.loads(line) for line in path.read_text().splitlines()]


def weights(workdir):
  return safetensors.numpy.load_file(workdir / "hf/model.safetensors")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
  """Returns the workdirs of both tiny configs, with a checkpoint in the middle of RL."""
  folder = tmp_path_factory.mktemp("rlsf")
  with pytest.MonkeyPatch.context() as patch:
    warm_starts.share(patch)
    for name in ("rlsf", "rlsf_dpo"):
      rl_lm.train(tiny(name, checkpoint={"every": 3}), folder / name)
  return folder


@pytest.mark.parametrize("name", ["rlsf", "rlsf_dpo"])
def test_both_tiny_configs_train(name, trained):
  assert_trained(trained / name)


def test_ppo_learns_from_the_scaled_model_and_is_graded_by_the_answers(trained):
  workdir = trained / "rlsf"
  model = RewardModel(str(workdir / "reward_model/hf"), config=tiny("rlsf"))
  scores = []
  for row in read(workdir / "self_feedback/traces.jsonl"):
    sure = {t["text"]: t["confidence"] for t in row["traces"] if t["answer"]}
    paired = [text for text in sure if any(abs(sure[text] - c) > 0.01 for c in sure.values())]
    episodes = [Episode.given(Example("", row["prompt"]), (), (), text) for text in paired]
    scores += [score.total for score in (model(episodes) if episodes else ())]
  low, high = json.loads((workdir / "reward_model/range.json").read_text()).values()
  assert (low, high) == pytest.approx((min(scores), max(scores)), abs=1e-6)
  for sample in read(workdir / "samples.jsonl"):
    expected = np.clip(2 * (sample["parts"].get("raw", low) - low) / (high - low) - 1, -1, 1)
    assert sample["reward"] == pytest.approx(expected) and sample["outcome"] is None
  for result in map(json.loads((workdir / "eval.json").read_text()).get, ("before", "after")):
    assert result["reward"] == result["correct"] and result["with_confidence"] > 0.9
    assert abs(result["correct"] - result["confidence"]) - 0.05 <= result["ece"] < 1


def test_what_the_reward_model_never_saw_gets_the_lowest_reward(trained):
  config = tiny("rlsf", cot_decoding={"opening": "1"})
  reward = ScaledReward(config, Workdir(trained / "rlsf"))
  reward.load(pytest.fail, None)  # The range is saved, so it needs no traces.
  episodes = [Episode.given(Example("", "4+4+4="), (), (), text) for text in ("12", "", "9")]
  whole, *others = reward([*episodes, dataclasses.replace(episodes[0], truncated=True)])
  assert "raw" in whole.parts and others == [Score(-1.0)] * 3


@pytest.mark.parametrize("name", ["rlsf", "rlsf_dpo"])
def test_a_resume_is_exact_and_a_lost_trace_comes_from_the_frozen_policy(name, trained, tmp_path):
  shutil.copytree(whole := trained / name, tmp_path, dirs_exist_ok=True)
  for lost in ("checkpoints/rl/4", "hf", "self_feedback/parts"):
    shutil.rmtree(tmp_path / lost)
  for lost in ("eval.json", "evaluations/test-4.json", "reward_model/range.json"):
    (tmp_path / lost).unlink(missing_ok=True)
  rl_lm.train(tiny(name, checkpoint={"every": 3}), tmp_path)
  assert any((tmp_path / "self_feedback/parts").iterdir())
  assert read(tmp_path / "self_feedback/traces.jsonl") == read(whole / "self_feedback/traces.jsonl")
  np.testing.assert_equal(weights(tmp_path), weights(whole))


def test_pairs_need_no_answers_and_decoding_resumes(trained, tmp_path, monkeypatch):
  decoded, traces = [], CotDecoding.traces

  def counted(self, examples, run):
    decoded.append(len(examples))
    if decoded == [16, 16]:
      raise InterruptedError
    return traces(self, examples, run)

  def stop(job, pairs, **options):
    raise StopIteration([(pair.prompt, pair.answer, pair.fields) for pair in pairs()])

  def pairs_of(workdir, columns, **changes):
    rows = (json.dumps({"question": f"{i % 8}+{i // 8}+3=", **columns(i)}) for i in range(32))
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    model = {"model.name": str(trained / "rlsf/hf"), "supervised.steps": 0, "rlsf.prompts": 99}
    data = {"train": str(tmp_path / "train.jsonl"), "eval": ""}
    with pytest.raises(StopIteration) as stopped:
      rl_lm.train(tiny("rlsf", **model | changes, data=data), tmp_path / workdir)
    return stopped.value.value

  monkeypatch.setattr(preferences, "_PART", 16)
  monkeypatch.setattr(CotDecoding, "traces", counted)
  monkeypatch.setattr("rl_lm.recipes.rlsf.rlhf_from", stop)
  with pytest.raises(InterruptedError):
    pairs_of("bare", lambda i: {})
  bare = pairs_of("bare", lambda i: {})
  assert len(bare) > 32 and len(decoded) == 3
  assert pairs_of("right", lambda i: {"answer": i % 8 + i // 8 + 3}) == bare
  assert pairs_of("wrong", lambda i: {"answer": 12}) == bare
  with pytest.raises(UserError, match=r"No prompt has two traces.*an answer was found in 0\."):
    pairs_of("bare", lambda i: {}, cot_decoding={"opening": "####"})
  pairs_of("bare", lambda i: {}, model={"name": str(trained / "rlsf_dpo/hf")})
  assert len(decoded) == 3 + 4 * 2  # Other options and other weights both decode anew.


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"rlsf.branches": 1}, "rlsf.branches is 1, but must be at least 2"),
    ({"cot_decoding.closing": "}"}, "without cot_decoding.opening"),
    ({"cot_decoding.cue": "So the answer is"}, "leaves none of rollout.max_new_tokens"),
    ({"eval.samples": 2}, "would ignore eval.samples"),
    ({"eval.temperature": 0.5}, "would ignore eval.samples, .temperature"),
    ({"eval.collector": ""}, "Set eval.collector=cot_decoding"),
    ({"rollout.collector": ""}, "needs self_reward or self_pairs"),
    ({"recipe": "rlvr"}, "self_reward needs recipe=rlsf"),
  ],
)
def test_mistakes_show_before_any_weights(changes, message, tmp_path, monkeypatch):
  monkeypatch.setattr("rl_lm.commands.models.initial_params", lambda *_: pytest.fail("Loaded."))
  with pytest.raises(UserError, match=message):
    rl_lm.train(tiny("rlsf", **changes, data={"task": {"train_examples": 8}}), tmp_path)
