import numpy as np
import pytest

from rl_lm.rewards import ABSTENTION, make_reward
from rl_lm.types import Outcome
from tests.rewards.episodes import episode, group, totals


def tagged(answer):
  return f"<think>3 * 6</think>\n<answer>{answer}</answer>"


def outcome(text, answer="18", **options):
  (score,) = make_reward("ternary", **options)(group(text, answer=answer))
  return score.outcome


def test_worked_group():
  texts = [*map(tagged, ["18"] * 3 + [ABSTENTION] * 2 + ["17"] * 2), "18"]
  rewards = totals(make_reward("ternary", error_penalty=2, answer_format="tags")(group(*texts)))
  assert rewards == [1, 1, 1, 0, 0, -2, -2, -3]
  assert list(rewards - np.mean(rewards)) == [1.5, 1.5, 1.5, 0.5, 0.5, -1.5, -1.5, -2.5]


@pytest.mark.parametrize(
  ("penalty", "threshold"), [(1, 0.5), (2, 0.6667), (5, 0.8333), (10, 0.9091), (20, 0.9524)]
)
def test_answering_pays_above_the_threshold(penalty, threshold):
  reward = make_reward("ternary", error_penalty=penalty)
  right, wrong, abstain = totals(reward(group("18", "17", ABSTENTION)))
  assert (abstain - wrong) / (right - wrong) == pytest.approx(threshold, abs=5e-5)


def test_no_penalty_is_binary_except_for_malformed_output():
  episodes = group("18", "17", ABSTENTION, "")
  assert totals(make_reward("ternary", error_penalty=0)(episodes)) == [1, 0, 0, -0.5]
  scores = make_reward("binary")(episodes)
  assert totals(scores) == [1, 0, 0, 0]
  assert [score.outcome for score in scores] == ["correct", "wrong", "abstain", "malformed"]


def test_truncation_is_malformed_only_for_ternary():
  cut = group("18", ABSTENTION, truncated=True)
  assert totals(make_reward("ternary", error_penalty=2)(cut)) == [-3, -3]
  assert totals(make_reward("binary")(cut)) == totals(make_reward("math")(cut)) == [1, 0]


@pytest.mark.parametrize(
  ("text", "expected"),
  [
    (tagged(" 18 "), "correct"),
    (tagged(" i  DON\u2019T know. "), "abstain"),
    (tagged("I don't know, maybe 18"), "malformed"),
    (tagged(""), "malformed"),
    ("<answer>18</answer>", "malformed"),
    (tagged("18") + " Done.", "malformed"),
    (tagged("17") + "<answer>18</answer>", "malformed"),
    ("<answer>18</answer><think></think>", "malformed"),
    (ABSTENTION, "malformed"),
  ],
)
def test_tags_format(text, expected):
  assert outcome(text, answer_format="tags") == expected


@pytest.mark.parametrize(
  ("text", "expected"),
  [
    ("Not 5. <answer>18</answer> Nor 7.", "correct"),
    ("Perhaps 18. <answer>I don't know</answer>", "abstain"),
    ("9 * 2 = 18, but that may be off. Sorry, I don\u2019t know.", "abstain"),
    ("Try 18\n**I don't know**", "abstain"),
    (r"So $\boxed{\text{I don't know}}$.", "abstain"),
    ("I don't know yet. Doubling 9 gives 18.", "correct"),
    ("I don't know, maybe 17", "wrong"),
    ("18 or I don't know", "malformed"),
    (r"\boxed{18}. I don't know.", "malformed"),
    ("What a nice question", "malformed"),
  ],
)
def test_free_format(text, expected):
  assert outcome(text) == expected


@pytest.mark.parametrize(
  ("checker", "gold", "right", "wrong", "unreadable"),
  [
    ("integer", "So\n#### 1,000", " 01000", "-1000", "1000 1000"),
    ("exact", "New York", "new  york.", "York", "."),
    (
      "knights_knaves",
      "Ava is a knight, and Ben is a knave",
      "(1) Ben is a knave (2) Ava is a knight",
      "Ava is a knave. Ben is a knave.",
      "Ava is a knight.",
    ),
  ],
)
def test_checkers(checker, gold, right, wrong, unreadable):
  outcomes = [outcome(text, gold, checker=checker) for text in (right, wrong, unreadable)]
  assert outcomes == [Outcome.CORRECT, Outcome.WRONG, Outcome.MALFORMED]


def test_users_checker_fails_only_its_own_episode(tmp_path):
  (tmp_path / "my.py").write_text(
    "def check(answer, gold):\n  return 'yes' if answer == '?' else int(answer) > int(gold)"
  )
  scores = make_reward("binary", checker=f"{tmp_path}/my.py:check")(group("19", "x", "17", "?"))
  assert totals(scores) == [1, None, 0, None]
  assert "ValueError" in scores[1].error and "True, False or None" in scores[3].error


@pytest.mark.parametrize(("checker", "gold"), [("math", None), ("math", ""), ("integer", "1.5")])
def test_bad_gold_is_reported_with_its_example(checker, gold):
  episodes = [episode("18", answer=gold, id="train.jsonl:7"), episode("18")]
  bad, good = make_reward("ternary", checker=checker)(episodes)
  assert (bad.total, bad.outcome, good.total) == (None, None, 1)
  assert "train.jsonl:7" in bad.error and "gold answer" in bad.error
