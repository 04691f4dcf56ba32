import math
import types

import jax
import numpy as np
import pytest

import rl_lm
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.objectives import ADVANTAGES, policy_objective, trust_region
from rl_lm.objectives.corrections import truncated_importance
from rl_lm.recipes.armor import Anchors, MixedRatio, ResetReference
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.scoring import score_groups
from rl_lm.rollout.wrappers import dynamic_sampling
from rl_lm.sampling import Completion, Request, SamplingParams
from rl_lm.training.metrics import rollout_metrics
from rl_lm.types import Example, Outcome, Score
from tests.commands.conftest import read_lines, small_config
from tests.helpers import random_params, tiny_decoder, tiny_run
from tests.objectives.packing import by_episode, differentiate, means, pack


def token(old, reference, new, **more):
  logs = dict(old_logprob=np.log(old), reference_logprob=np.log(reference))
  return dict(logprob=[np.log(new)], **logs, **more)


def ascent(tokens, alpha=15 / 16, **options):
  """Returns the loss, the metrics, and the objective's gradient at each token, unweighted."""
  stats, batch = pack(tokens)
  objective = policy_objective(ratio=MixedRatio(alpha=alpha), **options)
  loss, metrics, gradient = differentiate(objective)(stats, batch)
  assert np.isfinite(gradient.logprob).all()  # Though every masked place holds NaN.
  slopes = -len(tokens) * np.concatenate(by_episode(gradient.logprob, batch))
  return float(loss), means(metrics), slopes


@pytest.mark.parametrize(
  ("old", "reference", "new", "ratio", "slope", "band"),
  [
    (0.2, 0.4, 0.3, 1.441176, 1.323529, (0.154667, 0.263467)),
    (0.01, 0.5, 0.02, 1.230769, 0.461538, (0.001333, 0.022133)),
    (0.2, 0.2, 0.3, 1.468750, 1.406250, (0.157333, 0.259733)),
  ],
)
def test_the_mixed_ratio_its_gradient_and_its_band(old, reference, new, ratio, slope, band):
  loss, _, slopes = ascent([token(old, reference, new)], clip_high=math.inf)
  assert (-loss, *slopes) == pytest.approx((ratio, slope), abs=1e-5)
  edges = [
    token(old, reference, edge + sign * side, advantage=sign)
    for edge, sign in zip(band, (-1, 1), strict=True)
    for side in (-1e-5, 1e-5)
  ]
  assert np.sign(ascent(edges, clip_high=0.28)[2]).tolist() == [-1, 0, 1, 0]


def test_at_alpha_1_it_is_the_plain_ratio_and_needs_no_reference():
  assert ascent([token(0.2, 0.4, 0.22)], alpha=1.0)[2] == pytest.approx([1.1])
  assert not policy_objective(ratio=MixedRatio(alpha=1.0)).needs_reference
  assert policy_objective(ratio=MixedRatio()).needs_reference


def test_before_any_update_the_ratio_is_1_and_the_gradient_is_the_policys_share():
  loss, _, slopes = ascent([token(0.2, 0.4, 0.2), token(1e-30, 1e-30, 1e-30)])
  assert loss == -1 and slopes == pytest.approx([3 / 3.4, 15 / 16], abs=1e-5)


def test_the_log_ratio_is_clamped():
  loss, _, slopes = ascent([token(1e-30, 1e-30, 0.5, advantage=-1.0)])
  assert loss == pytest.approx(math.exp(20)) and slopes == [0]


def test_anchors_are_exempt_from_trust_regions_and_sampler_corrections():
  def slopes(**options):
    stats, batch = pack([token(0.2, 0.2, 0.2, sampler_logprob=np.log(0.8))] * 2)
    flags = np.zeros(batch.mask.shape, np.float32)
    flags[1] = 1
    batch = batch._replace(columns={**batch.columns, "off_policy": flags})
    gradient = differentiate(policy_objective(**options))(stats, batch)[2]
    return -2 * np.concatenate(by_episode(gradient.logprob, batch))

  assert slopes(trust_region=trust_region("sampled_max")) == pytest.approx([0, 1])
  assert slopes(correction=truncated_importance()) == pytest.approx([0.25, 1])


class Scripted:
  """A run whose models answer the prompt `100 0110` with these grades: policy, then reference."""

  seed = step = version = 0
  tokenizer = types.SimpleNamespace(decode=lambda ids: chr(ids[0]))

  def __init__(self, *refills):
    self.refills, self.requests = refills, {"policy": [], "reference": []}

  def stream(self, requests, sampling, model):
    self.requests[model] += requests
    for request in requests:
      sample = request.seed[-1]
      tokens = np.array([bytes(request.prompt).split()[model == "reference"][sample], sample])
      yield Completion(tokens, tokens > -1, 0 * tokens, -np.ones(2), np.ones(2), None, False)

  def score(self, reward, groups, count):
    return score_groups(reward, groups)

  def logprobs(self, episodes):
    return [np.full(2, -7.0) for _ in episodes]

  def more_examples(self, count, attempt):
    return examples(*self.refills[attempt - 1])


SCORES = {
  "1": Score(1.0, outcome=Outcome.CORRECT),
  "0": Score(0.0, outcome=Outcome.WRONG),
  "l": Score(0.5, outcome=Outcome.CORRECT),  # Right, but long.
  "x": Score(None, error="failed"),
  "y": Score(1.0),
  "n": Score(0.9),
  "s": Score(0.5, unshaped=1.0),  # Right by a reward without grades, but long.
}


def examples(*prompts):
  return [Example(prompt, prompt) for prompt in prompts]


def anchors(**options):
  def reward(group):
    return [SCORES[episode.text] for episode in group]

  def encode(example):
    return tuple(example.prompt.encode())

  return Anchors(GroupCollector(encode, SamplingParams(2), 4, reward), **options)


def test_the_first_right_candidate_joins_the_group_and_its_baseline():
  (group,) = anchors()(examples("100 0110"), Scripted())
  assert [e.off_policy for e in group] == [False, False, False, True]
  assert group[-1].tokens[1] == 1
  advantages = [a[0] for a in ADVANTAGES["grpo"]([group])[0]]
  assert advantages == pytest.approx([0.866024, -0.866024, -0.866024, 0.866024], abs=1e-6)
  assert rollout_metrics([group], 0)["reward"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
  ("prompt", "keep_all_wrong", "asked", "anchor"),
  [
    ("111 1111", True, False, None),
    ("000 0011", False, False, None),
    ("000 0011", True, True, 2),
    ("100 0000", False, True, None),
    ("1l1 1111", False, False, None),
    ("l00 x0l1", False, True, 2),
    ("1x1 1111", False, False, None),
    ("xxx 1111", True, False, None),
    ("ynn nyyy", False, True, 1),
    ("ysy yyyy", False, False, None),
    ("snn nsyy", False, True, 1),
  ],
)
def test_which_groups_get_candidates_and_an_anchor(prompt, keep_all_wrong, asked, anchor):
  collect, run = anchors(keep_all_wrong=keep_all_wrong), Scripted()
  (group,) = collect(examples(prompt), run)
  assert (len(run.requests["policy"]), len(run.requests["reference"])) == (3, 4 * asked)
  assert [e.tokens[1] for e in group[3:]] == ([] if anchor is None else [anchor])
  assert collect.keeps(group) == (anchor is not None)


def test_dynamic_sampling_refills_until_every_group_has_an_anchor_and_counts_all_rounds():
  run = Scripted(["100 0000", "000 1000"])
  collect = dynamic_sampling(anchors(keep_all_wrong=True))
  groups = collect(examples("111 1111", "010 0001"), run)
  assert [group[0].example.id for group in groups[:2]] == ["010 0001", "000 1000"]
  assert [group[0].set_aside for group in groups] == [False, False, True, True]
  logged = rollout_metrics(groups, 0)
  assert logged["anchors/keep_rate"] == logged["sampling/keep_rate"] == 0.5
  assert logged["anchors/found"] == pytest.approx(2 / 3)
  assert (logged["sampling/tokens"], logged["anchors/tokens_per_prompt"]) == (24, 6)
  seeds = [request.seed for requests in run.requests.values() for request in requests]
  assert len(set(seeds)) == len(seeds) == 24


def even(completions, **kwargs):
  """Right about half of the time, even for a random model."""
  return [float(sum(map(ord, text)) % 2) for text in completions]


@pytest.mark.parametrize("sampler_devices", [0, 1])
def test_an_anchor_is_the_references_text_with_the_policys_log_probs(sampler_devices):
  run = tiny_run()
  run.params["reference"] = jax.device_put(random_params(run.decoder, seed=1))
  keys = {"mesh.sampler.devices": sampler_devices, "rollout.max_staleness": 1}
  sampling = SamplingParams(8, stop_ids=tuple(range(64)))

  def reward(group):
    return [Score(float(place % 2)) for place in range(len(group))]

  collect = GroupCollector(lambda example: tuple(example.prompt.encode()), sampling, 3, reward)
  wrapped = Anchors(collect, candidates=2, config=changed(rl_lm.load_config("armor"), keys))
  found = [group[2] for group in wrapped(examples("ab", "cd", "ef", "gh"), run)]
  assert len({len(anchor.tokens) for anchor in found}) > 1
  own = np.concatenate([anchor.columns["sampler_logprob"] for anchor in found])
  assert own == pytest.approx(np.concatenate(run.logprobs(found)), abs=1e-4)
  again = run.generate([Request(e.context, e.seed) for e in found], sampling, "reference")
  assert [done.tokens.tolist() for done in again] == [e.tokens.tolist() for e in found]
  assert own != pytest.approx(np.concatenate([done.logprobs for done in again]), abs=0.1)


def test_resets_come_on_time_and_copy_only_what_is_trained():
  run = tiny_run(tiny_decoder(lora_rank=2))

  def resets(**options):
    hook = ResetReference(**options)
    return [s for s in range(1, 8) if hook(run.at_step(s), {})["reference_reset"]]

  assert not resets(every=0) and "reference" not in run.params
  assert resets(every=2) == [2, 4, 6] and resets(every=1, until=3) == [1, 2, 3]
  policy, reference = (jax.tree.leaves(run.params[name]) for name in ("policy", "reference"))
  assert all(map(np.array_equal, policy, reference))
  copied = sum(a is not b for a, b in zip(policy, reference, strict=True))
  assert copied == 2 * len(run.decoder.arch.lora.targets)


@pytest.mark.parametrize(
  ("keys", "message"),
  [
    ({"mixed_ratio.alpha": 0.0}, "alpha must be above 0 and at most 1"),
    ({"reset_reference.until": 1}, "until to be 0 or at least as large"),
    ({"anchors.candidates": 0}, "candidates is 0, but must be at least 1"),
    ({"rollout.group_size": 2}, "Raise it to 3 or more"),
    ({"rollout.collector": "dynamic_sampling, anchors"}, "anchors must come first"),
  ],
)
def test_bad_options_are_refused(keys, message, tmp_path):
  with pytest.raises(UserError, match=message):
    rl_lm.train(changed(rl_lm.load_config("armor:tiny"), {"mesh.data": 1, **keys}), tmp_path)


@pytest.mark.parametrize(
  "keys", [{"model.lora.rank": 2}, {"mesh.sampler.devices": 1, "trust_region.criterion": "max"}]
)
def test_a_stale_run_resumes_exactly_after_a_reset(keys, tmp_path):
  armor = {
    "reward.name": f"{__name__}:even",
    "rollout": {"collector": "anchors, dynamic_sampling", "max_staleness": 1},
    "objective.ratio": "mixed_ratio",
    "rl": {"steps": 5, "hooks": ("reset_reference",)},
    "reset_reference.every": 2,
    "data.eval": "",
  }
  config, gaps = changed(small_config(tmp_path), armor | keys), []

  def gap(run, metrics):
    trees = (jax.tree.leaves(run.params[name]) for name in ("policy", "reference"))
    gaps.append(not all(map(np.array_equal, *trees)))

  rl_lm.train(config, whole := tmp_path / "whole", hooks=[gap])
  assert gaps == [True, False, True, False, True]
  rl_lm.train(changed(config, {"rl.steps": 3}), broken := tmp_path / "broken")
  rl_lm.train(config, broken)
  for name in ("hf/model.safetensors", "samples.jsonl"):
    assert (broken / name).read_bytes() == (whole / name).read_bytes()
  assert read_lines(broken / "metrics.jsonl") == read_lines(whole / "metrics.jsonl")
  assert sum("off_policy" in line for line in read_lines(whole / "samples.jsonl")) == 5 * 2
