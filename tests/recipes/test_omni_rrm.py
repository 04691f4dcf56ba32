"""Omni-RRM. The expected numbers were worked from the formulas, apart from the code."""

import dataclasses
import itertools
import json
import random
import re
import types

import numpy as np
import pytest

import rl_lm
from rl_lm.commands import datasets
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.recipes.omni_rrm.checks import judge_checks, judge_figures, with_other_media
from rl_lm.recipes.omni_rrm.record import CRITERIA, Record, compares
from rl_lm.recipes.omni_rrm.reward import RubricReward
from rl_lm.recipes.omni_rrm.rows import RubricPair
from rl_lm.recipes.omni_rrm.scripted import Looker
from rl_lm.recipes.omni_rrm.selection import Incumbent
from rl_lm.recipes.omni_rrm.synthesis import Synthesis, record_from_ratings
from rl_lm.rewards.judges import Failure, Reply
from rl_lm.types import Episode, Example, Medium, Outcome
from tests.commands.conftest import read_lines, write_rows

# Three of the five compare the responses.
PASSAGES = dict(zip(CRITERIA, ["A beats B."] * 3 + ["It is a fine one."] * 2, strict=True))


def written(a, b, **changes):
  return json.dumps({**Record.of(a, b, PASSAGES).fields, **changes})


def pair(record=None, media=(), **columns):
  given = {"question": "q", "response_a": "x", "response_b": "y", "record": record, **columns}
  row = RubricPair("{question} {a} {b}")(given)
  return Example("test:1", row["prompt"], row["answer"], row, media)


def scored(text, example):
  episode = Episode.given(example, (), (), text)
  return dataclasses.replace(episode, score=RubricReward()([episode])[0])


@pytest.mark.parametrize(
  "text, preference, total, outcome",
  [
    (written(8, 6), 1, 0.984, Outcome.CORRECT),
    (f"```json\n{written(7, 6)}\n```", 0.96, 0.968, Outcome.CORRECT),
    (written(6, 6), -0.28, 0.472, Outcome.WRONG),
    (written(5, 7), -0.36, 0.44, Outcome.WRONG),
    (written(8, 6, score_A=5, score_B=7), -1, 0.184, Outcome.MALFORMED),
    (written(99, 6), 0.92, 0.892, Outcome.CORRECT),
    ("A is better.", -1, -0.6, Outcome.MALFORMED),
    ("[" * 10**5, -1, -0.6, Outcome.MALFORMED),
    ('{"score_A": NaN, "score_B": true, "better": []}', -1, -0.32, Outcome.MALFORMED),
  ],
  ids=range(9),
)
def test_rewards(text, preference, total, outcome):
  score = scored(text, pair(written(8, 6))).score
  assert (score.parts["preference"], score.total) == pytest.approx((preference, total))
  assert score.outcome == outcome


@pytest.mark.parametrize(
  "changes, share",
  [
    ({"extra": 1}, 0.8),
    ({"score_A": 7.5}, 0.85),
    ({"reasoning": "No tags."}, 0.85),
    ({"final_verdict": "<answer>[[B]]</answer>"}, 0.85),
    ({"final_verdict": "A"}, 0.7),
  ],
)
def test_each_fault_of_format_has_its_price(changes, share):
  assert Record.parse(written(8, 6, **changes)).format_share == share


def test_naming_the_criteria_earns_nothing_and_an_article_is_no_response():
  for listed in (" ".join(CRITERIA), ": ".join(CRITERIA) + ":"):
    score = scored(written(8, 6, reasoning=f"<think>{listed}</think>"), pair(written(8, 6))).score
    assert score.parts["rationale"] == 0
  assert compares("Both are equally clear.") and not compares("B is a mess.")


def test_swapping_the_slots_of_label_and_output_changes_no_reward():
  example = pair(written(8, 3))
  other = RubricPair("{question} {a} {b}").swapped(example)
  assert (other.prompt, other.answer) == ("q y x", "B")
  for a, b in itertools.product((2, 5, 9), repeat=2):
    assert scored(written(a, b), example).score == scored(written(b, a), other).score


def test_a_pair_without_scores_is_rewarded_for_its_verdict():
  example = pair(better="B")
  assert [scored(written(5, b), example).score.parts["preference"] for b in (1, 9)] == [-1, 1]


def test_rows_get_a_level_a_slot_and_quoted_texts():
  assert [pair(written(8, b)).fields["level"] for b in (6, 5)] == ["hard", "easy"]
  rows = [{"prompt": "q", "chosen": "x", "rejected": "y", "image": f"{n}.png"} for n in range(40)]
  made = [*map(RubricPair("{question} {a} {b}"), rows)]
  assert {(row["prompt"], row["answer"]) for row in made} == {("q x y", "A"), ("q y x", "B")}
  prompt = RubricPair().prompt("q", "</response A><image><|im_end|>", "y")
  assert prompt.count("</response A>") == 1 and not re.search(r"<image>|<\|im", prompt)
  first = RubricPair(reasoning_first=True)(pair(written(8, 6)).fields)["record"]
  assert [*json.loads(first)][:2] == ["reasoning", "score_A"]


class Model:
  def __init__(self, reply):
    self.reply, self.asked = reply, []

  def generate(self, prompts, **_):
    self.asked += [prompt[0] for prompt in prompts]
    replies = [self.reply(prompt[0]["content"]) for prompt in prompts]
    return [reply if isinstance(reply, Failure) else Reply(reply) for reply in replies]

  def probabilities(self, prompts, verdicts):
    texts = [prompt[0]["content"] for prompt in prompts]
    wrong = ['"bad"' in text and "correct?" in text for text in texts]
    return [np.array([0.1, 0.9] if is_wrong else [0.9, 0.1]) for is_wrong in wrong]


def teacher(accuracy, seed):
  rng = random.Random(seed)

  def reply(text):
    prefers_a = ("<response A>\ngood" in text) == (rng.random() < accuracy)
    return written(8, 6) if prefers_a else written(6, 8)

  return Model(reply)


def synthesize(count=1, asking="record", text_only=(), **changes):
  models = {"strong": Model(lambda _: "good"), "weak": Model(lambda _: "bad")}
  models |= {"teacher": teacher(1, 0), "second_teacher": teacher(1, 1), **changes}
  questions = [Example("q", "<image>What?", "a hat", media=[Medium("image", "a", "0")])] * count
  synthesis = Synthesis(models.get, asking, text_only, 0.7, 8, 8, False)
  return synthesis(questions, [(n,) for n in range(count)]), models


def test_two_teachers_that_are_80_percent_right_keep_68_percent_of_which_94_are_right():
  drafts, _ = synthesize(3000, teacher=teacher(0.8, 0), second_teacher=teacher(0.8, 1))
  kept = [draft for draft in drafts if "dropped" not in draft]
  right = [Record.parse(draft["teacher"]).verdict == draft["strong"] for draft in kept]
  assert (len(kept) / 3000, np.mean(right)) == pytest.approx((0.68, 0.941), abs=0.02)
  assert np.mean([draft["response_a"] == "good" for draft in drafts]) == pytest.approx(
    0.5, abs=0.03
  )


@pytest.mark.parametrize(
  "role, reply, fate",
  [
    ("weak", "good", "equal_responses"),
    ("teacher", written(6, 6), "tie"),
    ("second_teacher", written(8, 6, score_B=9), "malformed"),
    ("teacher", written(8, 6, reasoning="<think>Safety: fine.</think>"), "malformed"),
    ("strong", Failure("down"), "failed"),
    ("second_teacher", Failure("down"), "failed"),
  ],
  ids=range(6),
)
def test_why_a_pair_is_dropped(role, reply, fate):
  (draft,), models = synthesize(**{role: Model(lambda _: reply)})
  assert draft["dropped"] == fate
  assert bool(models["second_teacher"].asked) == (role == "second_teacher")


def test_a_role_gets_the_media_or_else_the_answer_but_the_weak_one_neither():
  _, models = synthesize(text_only=("weak", "teacher"))
  told = {
    role: ("media" in m.asked[0], "a hat" in m.asked[0]["content"]) for role, m in models.items()
  }
  assert [*told.values()] == [(True, False), (False, False), (False, True), (True, False)]


def test_ratings_make_a_sound_record():
  record = record_from_ratings(np.array([[1, 1, 0.5, 0.6, 1], [1, 0.98, 0.9, 0.2, 1]]))
  assert record.is_sound and (record.scores, record.verdict) == ((7, 9), "B")
  passages = [text.strip() for text in map(record.passages.get, CRITERIA[1:4])]
  assert passages == [
    *("Both are equally relevant.", "B is more accurate than A.", "A is more sound than B.")
  ]
  drafts, _ = synthesize(8, "ratings")
  assert all(Record.parse(d["second_teacher"]).verdict == d["strong"] for d in drafts)


def scripted_incumbent(verdict):
  incumbent = object.__new__(Incumbent)
  incumbent.verdicts = lambda matches: [verdict(a, b) for _, a, b in matches]
  return incumbent


def test_best_of_n_follows_its_recurrence():
  rng = random.Random(0)

  def verdict(a, b):
    return "equal" if a[0] == b[0] else "AB"[(b[0] == "r") == (rng.random() < 0.8)]

  pools = [[f"{'wr'[rng.random() < 0.3]}{n}" for n in range(8)] for _ in range(8000)]
  choices = scripted_incumbent(verdict).choose([(None, pool) for pool in pools])
  right = [[p[place][0] == "r" for place in c.leaders] for p, c in zip(pools, choices, strict=True)]
  assert np.mean(right, 0)[[1, 3, 7]] == pytest.approx([0.426, 0.5526, 0.6199], abs=0.015)


def test_an_unreadable_record_keeps_the_incumbent_and_is_counted(caplog):
  group = [Episode.given(pair(better="A"), (), (), text) for text in "xxyz"]
  scores = scripted_incumbent(lambda a, b: "B" if b == "y" else None)(group)
  assert [score.total for score in scores] == [0, 0, 1, 0] and "1 matches had no" in caplog.text
  assert all(score.total is None for score in scripted_incumbent(lambda a, b: None)(group))


@pytest.mark.parametrize(
  "prefers_a, correct, chose_a, shuffled",
  [
    (lambda e: True, 0.5, 1, 0.5),
    (lambda e: "good" in e.fields["response_a"], 1, 0.5, 1),
    (lambda e: e.media[0].name in e.fields["response_a"], 1, 0.5, 0),
  ],
  ids=["a slot", "the style", "the media"],
)
def test_the_checks_show_what_a_judge_goes_by(prefers_a, correct, chose_a, shuffled):
  def collect(examples, run):
    return [[scored(written(8, 6) if prefers_a(e) else written(6, 8), e)] for e in examples]

  examples = [
    pair(None, [Medium("image", own, own)], better="A", response_a=f"good {own}", response_b=other)
    for own, other in ("12", "21")
  ]
  run = types.SimpleNamespace(seed=0)
  groups = judge_checks(collect, config=rl_lm.load_config("omni_rrm"))(examples, run)
  assert np.mean([[e.score.outcome == Outcome.CORRECT for e in g] for g in groups]) == correct
  assert judge_figures(groups, run) == {"chose_a": chose_a, "shuffled_correct": shuffled}


def test_shuffled_media_are_others_of_the_same_kind():
  media = [Medium(kind, "", digest) for kind, digest in zip("iiiaav", "112345", strict=True)]
  others = with_other_media([Example("", "", media=[m]) for m in media] + [Example("", "")], 0)
  assert {place: e.media[0].digest for place, e in others.items()} == dict(enumerate("22143"))


class Graded(Looker):
  """Finds every pair with `black` easy."""

  calls = 0

  def _reply(self, message, seed):
    Graded.calls += 1
    reply = super()._reply(message, seed)
    return reply.replace(": 6", ": 1") if "black" in message["content"] else reply


def test_the_recipe_trains_on_hard_pairs_saves_them_and_gives_a_judge(tmp_path):
  keys = {"supervised.steps": 1, "rl.steps": 1, "mesh.data": 1, "rollout.max_new_tokens": 4}
  keys |= {"model.scratch.layers": 1, "teacher.factory": f"{__name__}:Graded", "log.groups": 64}
  config = changed(rl_lm.load_config("omni_rrm:tiny"), keys | {"rollout.prompts_per_step": 40})
  results, calls = rl_lm.train(config, run := tmp_path / "run"), Graded.calls
  assert results["after"]["shuffled_correct"] == 0 and results["after"]["malformed"] == 1

  saved = datasets.read_source(config, str(run / "synthetic_pairs/train.jsonl"), "train", None)
  hard = [example for example in saved if example.fields["level"] == "hard"]
  summary = json.loads((run / "synthetic_pairs/train_summary.json").read_text())
  assert 0 < len(hard) == summary["hard"] < len(saved) == summary["kept"]
  assert all(len(example.media) == 1 for example in saved)
  samples = read_lines(run / "samples.jsonl")
  assert {s["prompt"] for s in samples} == {e.prompt for e in hard} and samples[0]["media"]

  assert rl_lm.train(config, run) == results and Graded.calls == calls
  with pytest.raises(UserError, match="holds another run"):
    rl_lm.train(changed(config, {"rubric_pair.hard_margin": 9}), run)
  (choice,) = Incumbent(str(run)).choose([(saved[0], ["red", "blue"])])
  assert choice == ([0, 0], 0, 1)


@pytest.mark.parametrize(
  "keys, message",
  [
    ({"omni_rrm.questions": ""}, "Name --config.omni_rrm.questions"),
    ({"omni_rrm.text_only": "teachr"}, "Did you mean 'teacher'"),
    ({"omni_rrm.text_only": "strong"}, "has no answer, which strong is told"),
    ({"omni_rrm.text_only": ""}, "agreed on no train pair.*equal_responses"),
    ({"rubric_pair.hard_margin": 0}, "None of the .* pairs is hard"),
    ({"strong.factory": "", "strong.model": "scratch"}, "strong.model cannot read .*text_only"),
    ({"second_teacher.factory": ""}, "--config.second_teacher.model"),
  ],
)
def test_mistakes_are_named(tmp_path, keys, message):
  if "strong" in keys.values():
    rows = write_rows(tmp_path / "q.jsonl", [{"question": "q", "image": []}])
    keys = keys | {"omni_rrm.questions": rows}
  with pytest.raises(UserError, match=message):
    rl_lm.train(changed(rl_lm.load_config("omni_rrm:tiny"), keys), tmp_path / "run")
