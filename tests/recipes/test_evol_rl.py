import json
import string
import types

import numpy as np
import pytest

import rl_lm
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.evaluation.voting import Vote
from rl_lm.objectives import ADVANTAGES
from rl_lm.recipes.evol_rl import EvolRl, Ttrl, evol_scores
from rl_lm.rewards import make_reward
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.scoring import score_groups
from rl_lm.rollout.wrappers import collector_metrics, dynamic_sampling
from rl_lm.sampling import Completion, SamplingParams
from rl_lm.types import Example
from tests.commands.conftest import read_lines, small_config, write_rows

VECTORS = {
  r"a \boxed{7}": (1, 0, 0),
  r"b \boxed{07}": (0.8, 0.6, 0),
  "c #### 7": (0, 0.6, 0.8),
  r"d \boxed{4}": (0, 1, 0),
  r"e \boxed{4}": (0, 0, 1),
  r"f \boxed{9}": (0.6, 0, 0.8),
}
WORKED = [*VECTORS, ""]
REWARDS = [0.725, 0.5, 1, -0.5, -1, -1, -1]


class Scripted:
  """A run whose policy answers a prompt with the texts that its JSON lists."""

  seed = step = version = 0
  tokenizer = types.SimpleNamespace(decode=lambda ids: bytes(ids).decode())

  def stream(self, requests, sampling, model):
    for request in requests:
      text = json.loads(bytes(request.prompt))[request.seed[-1]]
      tokens = np.array([*text.encode(), 256])
      yield Completion(tokens, tokens > -1, 0 * tokens, 0.0 * tokens, 0.0 * tokens, None, False)

  def score(self, reward, groups, count):
    return score_groups(reward, groups)


def look_up(texts):
  return [VECTORS[text] for text in texts]


def collect(method, *responses, size=0, golds=(), outer=lambda inner: inner, **options):
  sampling, votes = SamplingParams(99, stop_ids=(256,)), len(responses[0])
  default = GroupCollector(
    lambda example: tuple(example.prompt.encode()), sampling, size or votes, make_reward("math")
  )
  pairs = zip(responses, golds or [None] * len(responses), strict=True)
  examples = [Example(str(texts), json.dumps(texts), gold) for texts, gold in pairs]
  return outer(method(default, **{"votes": votes} | options))(examples, Scripted())


def rewards(group):
  return [episode.score.total for episode in group]


def advantages(group):
  return [values[0] for values in ADVANTAGES["grpo"]([group])[0]]


def test_ttrl_pays_for_agreeing_with_the_majority():
  (group,) = collect(Ttrl, WORKED)
  assert rewards(group) == [1, 1, 1, 0, 0, 0, 0]
  assert advantages(group) == pytest.approx([1.0690] * 3 + [-0.8018] * 4, abs=1e-4)


def test_evol_rl_matches_the_worked_example():
  (group,) = collect(EvolRl, WORKED, embedder=look_up)
  novelty = [episode.score.parts["novelty"] for episode in group[:6]]
  assert novelty == pytest.approx([0.4, 0.31, 0.51, 0.7, 0.4, 0.4])
  assert rewards(group) == pytest.approx(REWARDS)
  expected = [1.0149, 0.7632, 1.3226, -0.3556, -0.915, -0.915, -0.915]
  assert advantages(group) == pytest.approx(expected, abs=1e-4)


def test_the_mean_is_over_a_responses_own_side_and_the_maximum_over_all():
  def novelty(weight):
    (group,) = collect(EvolRl, WORKED, embedder=look_up, mean_weight=weight)
    return [episode.score.parts["novelty"] for episode in group[:6]]

  assert novelty(1.0) == pytest.approx([0.6, 0.42, 0.82, 1, 0.6, 0.6])
  assert novelty(0.0) == pytest.approx([0.2, 0.2, 0.2, 0.4, 0.2, 0.2])


def test_opposite_vectors_are_no_more_novel_than_unrelated_ones():
  vectors = np.array([[1, 0], [-1, 0], [0, 1]])
  scores = evol_scores(Vote([True] * 3, [True] * 3, 0, 1), vectors)
  assert [(score.total, score.parts["novelty"]) for score in scores] == [(0.75, 1)] * 3


def test_scaling_and_rotating_the_vectors_changes_no_reward():
  rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))
  scales = np.array([[1e-3], [1], [2], [3], [40], [5]])
  (group,) = collect(EvolRl, WORKED, embedder=lambda texts: scales * look_up(texts) @ rotation)
  assert rewards(group) == pytest.approx(REWARDS)


def test_lone_equal_and_invalid_responses_in_one_batch(caplog):
  a, b, c, d, e, _, invalid = WORKED
  cases = {
    (invalid, invalid, "I don't know", "I don't know"): [-1, -1, -1, -1],
    (invalid, a, invalid, invalid): [-1, -1, -1, -1],
    (d, invalid, a, invalid): [1, -1, -0.5, -1],  # A tie goes to the first.
    (a, a, e, e): [0.75, 0.75, -0.75, -0.75],
    (a, b, c, a): [0.5, 0.5 + 0.5 * 0.07333 / 0.56, 1, 0.5],  # u is 0.2, 0.2733, 0.76 and 0.2.
  }
  groups = collect(EvolRl, *cases, embedder=look_up)
  assert np.array(list(map(rewards, groups))) == pytest.approx(
    np.array([*cases.values()]), abs=1e-4
  )
  assert any(advantages(groups[-1])) and not any(advantages(*collect(Ttrl, (a, b, c, a))))
  assert not caplog.messages
  assert rewards(*collect(EvolRl, [invalid] * 2, embedder=look_up)) == [-1, -1]
  assert "No response has an answer" in caplog.text


def test_only_what_follows_the_thinking_is_embedded():
  thought = [f"<think>{n}</think>\n{text}" for n, text in enumerate(VECTORS)]
  assert rewards(*collect(EvolRl, thought, embedder=look_up)) == pytest.approx(REWARDS[:6])


def test_all_vote_and_set_the_scale_but_only_the_first_are_kept():
  a, b, c, d, e, f, _ = WORKED
  (group,) = collect(Ttrl, [d, e, a, b, c, f], size=3, votes=0)
  assert [episode.text for episode in group] == [d, e, a] and rewards(group) == [0, 0, 1]
  assert rewards(*collect(EvolRl, [d, e, a, b, c, f], size=3, embedder=look_up)) == pytest.approx(
    [-0.5, -1, 0.725]
  )


def test_the_logs_grade_the_label_where_a_row_has_a_usable_answer():
  responses = [["7", "7", "4", ""], ["3", "7", "7", "7"], ["5"] * 4, ["7"] * 4]
  groups = collect(Ttrl, *responses, size=2, golds=["4", "7", None, "nan"])
  assert collector_metrics(episode for group in groups for episode in group) == {
    "vote/valid": 15 / 16,
    "vote/majority": 13 / 16,
    "vote/answers": 1.5,
    "vote/scattered": 0,
    "vote/tokens_per_prompt": 31 / 4,
    "vote/label_spread": 2 / 4,
    "gold/label_correct": 1 / 2,
    "gold/pass@1": 4 / 8,
    "gold/pass@4": 1,
  }
  assert [e.score for g in groups for e in g] == [
    e.score for g in collect(Ttrl, *responses, size=2) for e in g
  ]


def test_one_label_for_every_prompt_is_warned_of(caplog):
  collect(Ttrl, *[["7", "7", str(n)] for n in range(7)], ["5", "5", "7"])
  collect(Ttrl, *[["7", "7", "1"]] * 8)  # That is one prompt.
  assert not caplog.messages
  collect(Ttrl, *[["7", "7", str(n)] for n in range(8)])
  assert "8 different prompts all voted for one answer" in caplog.text


def test_majorities_of_one_and_ignored_rewards_are_warned_of(caplog):
  groups = collect(Ttrl, ["1", "2", ""], ["1", "2", "2"], ["1", "", ""])
  assert [group[0].metrics["vote/scattered"] for group in groups] == [1, 0, 0]
  assert not caplog.messages
  collect(Ttrl, ["1", "2", ""], ["1", "2", "3"], ["1", "1", ""])
  assert "no two answers agree" in caplog.text
  Ttrl(GroupCollector(None, SamplingParams(1), 2, make_reward("math, binary")))
  assert "No term of reward.name changes an update" in caplog.text


def test_dynamic_sampling_keeps_the_split_votes_whatever_is_right():
  a, b, _, d, *_ = WORKED
  groups = collect(
    EvolRl,
    *([a, b], [a, d]),
    golds=["7", "1"],
    embedder=look_up,
    outer=lambda inner: dynamic_sampling(inner, rounds=1),
  )
  assert [(group[1].text, group[1].set_aside) for group in groups] == [(d, False), (b, True)]


@pytest.mark.parametrize(
  ("keys", "message"),
  [
    ({"evol_rl.votes": 7}, r"votes \(7\) at least as large"),
    ({"rollout.group_size": 1}, "must be at least 2"),
    ({"evol_rl.mean_weight": 1.5}, "mean_weight is 1.5, but must be from 0 to 1"),
    ({"evol_rl.embedder": "/no/such/folder"}, "Check evol_rl.embedder"),
    ({"rollout.collector": "dynamic_sampling, evol_rl"}, "vote must come first"),
    ({"rollout.max_staleness": 1, "mesh.sampler.devices": 1}, "needs the learner's devices"),
  ],
)
def test_bad_options_are_refused_before_training(keys, message, tmp_path):
  with pytest.raises(UserError, match=message):
    rl_lm.train(changed(rl_lm.load_config("evol_rl:tiny"), {"mesh.data": 1, **keys}), tmp_path)
  assert not (tmp_path / "checkpoints").exists()


def same_remainder(answer, other):
  """A checker under which even a random model has majorities."""
  return sum(answer.encode()) % 3 == sum(other.encode()) % 3


@pytest.mark.parametrize("name", ["ttrl", "evol_rl"])
def test_no_update_depends_on_the_gold_answers_or_on_a_resume(name, tmp_path):
  keys = {
    "rollout": {"collector": name, "max_staleness": int(name == "evol_rl")},
    "reward": {"name": "binary", "checker": f"{__name__}:same_remainder", "timeout": 0.0},
    "rollout.stop_strings": tuple(string.ascii_letters),  # A cut response would have no vote.
    "data.eval": "",
    **({"evol_rl.embedder": "policy"} if name == "evol_rl" else {}),
  }
  config = changed(small_config(tmp_path), keys)

  def train(label, column, stops=(3,)):
    rows = [{"question": f"{n}+{n}=", **column(n)} for n in range(6)]
    data = {"data.train": write_rows(tmp_path / f"{label}.jsonl", rows)}
    for steps in stops:
      rl_lm.train(changed(config, data | {"rl.steps": steps}), tmp_path / label)
    lines = read_lines(tmp_path / label / "metrics.jsonl")
    golds = [{k: line.pop(k) for k in list(line) if k.startswith("gold/")} for line in lines]
    return golds, (lines, (tmp_path / label / "hf/model.safetensors").read_bytes())

  right, trained = train("right", lambda n: {"answer": 2 * n})
  scrambled, same = train("scrambled", lambda n: {"answer": 2 * ((n + 1) % 6)})
  absent, resumed = train("absent", lambda n: {}, stops=(2, 3))
  assert trained == same == resumed and all(line["grad_norm"] > 0 for line in trained[0])
  assert all(right) and right != scrambled and not any(absent)
