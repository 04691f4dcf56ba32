import json

import numpy as np
import pytest

from rl_lm.errors import UserError
from rl_lm.evaluation.statistics import paired_gain, pass_at_k, summarize
from rl_lm.training.evaluator import _graded
from rl_lm.training.metrics import sample_record
from rl_lm.types import Outcome, Score
from tests.rewards.episodes import episode

SCORES = {
  "c": Score(1, outcome=Outcome.CORRECT),
  "a": Score(0, outcome=Outcome.ABSTAIN),
  "w": Score(-2, outcome=Outcome.WRONG),
  "m": Score(-3, outcome=Outcome.MALFORMED),
  "x": Score(None, error="failed"),
}


def groups(*rows, **options):
  """One group for each string of outcome letters, each with its own prompt by default."""
  return [
    [episode(score=SCORES[c], truncated=c == "m", **{"prompt": str(i), **options}) for c in row]
    for i, row in enumerate(rows)
  ]


def test_pass_at_k_is_unbiased():
  assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1]
  worked = [pass_at_k(10, 3, k) for k in (1, 2, 5, 8)]
  assert worked == pytest.approx([0.3, 0.5333, 0.9167, 1], abs=5e-5)
  assert pass_at_k(5000, 1, 2500) == 0.5


def test_k_above_n_raises():
  with pytest.raises(UserError, match="pass@5"):
    pass_at_k(4, 1, 5)
  with pytest.raises(UserError, match="pass@5"):
    summarize(groups("cwww"), error_penalty=1, pass_at=[5])


def test_summary():
  summary = summarize(groups("ccca", "awwm", "xxxx"), error_penalty=2, pass_at=[2])
  intervals = summary.pop("intervals")
  assert summary == {
    "examples": 3,
    "samples": 12,
    "invalid": 4,
    "correct": 3 / 8,
    "wrong": 3 / 8,
    "abstain": 2 / 8,
    "malformed": 1 / 8,
    "truncated": 1 / 8,
    "conditional_accuracy": 0.5,
    "score": -3 / 8,
    "reward": -0.5,
    "pass@2": 0.5,
  }
  assert intervals.keys() == summary.keys() - {"examples", "samples", "invalid"}
  assert all(low < summary[name] < high for name, (low, high) in intervals.items())


@pytest.mark.parametrize(
  ("correct", "wrong", "row"),
  [
    (4020, 193, [0.804, 0.766, 0.727, 0.611, 0.418, 0.032]),
    (3295, 28, [0.659, 0.653, 0.648, 0.631, 0.603, 0.547]),
  ],
)
def test_rows_of_the_papers_score_table(correct, wrong, row):
  sample = groups(("c" * correct + "w" * wrong).ljust(5000, "a"))
  scores = [summarize(sample, error_penalty=p)["score"] for p in (0, 1, 2, 5, 10, 20)]
  assert scores == pytest.approx(row, abs=1e-3)
  # The two rows cross here.
  assert summarize(sample, error_penalty=4.39)["score"] == pytest.approx(0.6345, abs=2e-4)


@pytest.mark.parametrize("rows", [(), ("xx",), ("aa",)])
def test_undefined_means_are_none(rows):
  summary = summarize(groups(*rows), error_penalty=1, pass_at=[2])
  assert json.loads(json.dumps(summary, allow_nan=False))["conditional_accuracy"] is None
  assert summary["correct"] == (0 if rows == ("aa",) else None)


def test_scores_without_an_outcome_are_split_at_correct_at():
  sample = [[episode(score=Score(total)) for total in (0.2, 0.5, 0.7, 1.0)]]
  assert summarize(sample, error_penalty=1)["correct"] == 0.25
  assert summarize(sample, error_penalty=1, correct_at=0.5)["wrong"] == 0.25


def test_levels_come_in_natural_order():
  sample = groups("aw", fields={"n": 10}) + groups("cc", "cw", fields={"n": 2})
  assert list(summarize(sample, error_penalty=2, level_field="n")["by_level"].items()) == [
    ("2", {"examples": 2, "correct": 0.75, "wrong": 0.25, "abstain": 0, "score": 0.25}),
    ("10", {"examples": 1, "correct": 0, "wrong": 0.5, "abstain": 0.5, "score": -1}),
  ]


def test_interval_is_agresti_coull_and_copies_do_not_narrow_it():
  once = groups(*"c" * 5, *"w" * 15)
  for sample in (once, once * 4, [group * 4 for group in once]):
    interval = summarize(sample, error_penalty=1)["intervals"]["correct"]
    assert interval == pytest.approx([0.1081, 0.4725], abs=1e-4)


@pytest.mark.parametrize("letter", "caw")
def test_unanimous_samples_leave_some_doubt(letter):
  sample = groups(*[letter * 2] * 30)
  intervals = summarize(sample, error_penalty=1, pass_at=[2])["intervals"]
  assert all(high - low > 0.1 for low, high in intervals.values())
  low, high = paired_gain(sample, sample, error_penalty=1)["interval"]
  assert low < 0 < high


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.3), (0.1, 2.0), (20.0, 20.0)])
def test_intervals_cover_the_truth(a, b):
  """Each prompt has its own success rate, from Beta(a, b), and appears in two groups."""
  rng = np.random.default_rng(0)
  p = a / (a + b)
  truth = {
    "correct": p,
    "score": p - 2 * (1 - p),
    "reward": p - 2 * (1 - p),
    "pass@2": 1 - (1 - p) * (b + 1) / (a + b + 1),
    "gain": 3 * (1 - p) / 4,
  }
  outcomes = groups(*["wc"] * 30)

  def draw(rates):
    return [
      [pair[int(hit)] for hit in rng.random(2) < rate]
      for pair, rate in zip(outcomes, rates, strict=True)
      for _ in range(2)
    ]

  covered = []
  for _ in range(150):
    rates = rng.beta(a, b, len(outcomes))
    before, after = draw(rates), draw(rates + (1 - rates) / 4)
    intervals = summarize(before, error_penalty=2, pass_at=[2])["intervals"]
    intervals["gain"] = paired_gain(before, after, error_penalty=2)["interval"]
    covered.append([intervals[k][0] <= value <= intervals[k][1] for k, value in truth.items()])
  assert np.mean(covered, axis=0).min() >= 0.92


def test_pairing_cancels_the_differences_between_prompts():
  before = groups(*"c" * 100, *"w" * 85, *"w" * 15, "c")
  after = groups(*"c" * 100, *"w" * 85, *"c" * 15, "x")
  gain = paired_gain(before, after[::-1], error_penalty=1)
  assert gain["score"] == pytest.approx(0.15)
  assert gain["interval"] == pytest.approx([0.0714, 0.2256], abs=1e-3)
  with pytest.raises(ValueError, match="same prompts"):
    paired_gain(before, after[1:], error_penalty=1)


def test_a_reward_that_grades_nothing_has_its_own_change():
  def scored(*totals):
    return [[episode(score=Score(x), prompt=str(i))] for i, x in enumerate(totals)]

  gain = paired_gain(scored(0.1, 0.5), scored(0.3, 0.9), error_penalty=1)
  low, high = gain["reward_interval"]
  assert (gain["score"], gain["reward"]) == pytest.approx((0, 0.3)) and low < 0.3 < high
  assert "reward" not in paired_gain(scored(0, 1), scored(1, 1), error_penalty=1)
  assert "reward" not in paired_gain(groups("w"), groups("c"), error_penalty=1)


def test_a_saved_episode_is_graded_without_its_shaping():
  def saved(merit):
    shaped = episode(score=Score(merit - 0.25, unshaped=merit))
    return [_graded([json.loads(json.dumps(sample_record(shaped)))])]

  gain = paired_gain(saved(0.0), saved(1.0), error_penalty=0)
  assert gain["score"] == 1 and "reward" not in gain
