"""Reading verdicts from replies, with worked probabilities."""

import math

import numpy as np
import pytest

from rl_lm.rewards.judges import Reply
from rl_lm.rewards.judges.interface import check_verdicts
from rl_lm.rewards.judges.verdicts import Token, read_probabilities

RATINGS = [str(n) for n in range(1, 11)]


def read(verdicts, *places, text=None, truncated=False):
  tokens = [Token(next(iter(p)), {t: math.log(c) for t, c in p.items()}) for p in places]
  reply = Reply("".join(t.text for t in tokens) if text is None else text, truncated)
  found = read_probabilities(reply, tokens, verdicts)
  return found if found is None else {verdicts[i]: found[i] for i in np.flatnonzero(found)}


@pytest.mark.parametrize(
  ("verdicts", "text", "verdict"),
  [
    (RATINGS, " 10", "10"),
    (RATINGS, "**7**", "7"),
    (RATINGS, "Rating: 7/10", "7"),
    (RATINGS, "I give it 1 out of 10.", "1"),
    (RATINGS, "8. It has 2 faults.", "8"),
    (RATINGS, "7.5", None),
    (RATINGS, "-3", None),
    (RATINGS, "7-8", None),
    (RATINGS, "100", None),
    (RATINGS, "On a scale of 1 to 10", None),
    (RATINGS, "", None),
    ("AB", "Response B is a better one.", "B"),
    ("AB", "B\n\nA is wrong.", "B"),
    ("AB", "A better one is B", None),
    ("AB", "A/B", None),
    ("AB", "Both", None),
    (["Yes", "No"], "no.", "No"),
    (["Yes", "No"], "Nobody knows", None),
    (["sure", "not sure"], "I am not sure", "not sure"),
  ],
)
def test_a_reply_gives_a_verdict_only_if_it_is_clear(verdicts, text, verdict):
  assert read(list(verdicts), text=text) == (verdict and {verdict: 1})


def test_the_start_of_an_analysis_is_no_verdict():
  assert read(["A", "B"], text="Response A gives a long", truncated=True) is None
  assert read(["A", "B"], text="A. It gives a long", truncated=True) == {"A": 1}


def test_chances_are_read_where_the_verdict_stands():
  found = read(["A", "B"], {"Response": 0.5, "A": 0.4}, {" B": 0.6, " A": 0.2}, {".": 0.1})
  assert found == pytest.approx({"A": 0.25, "B": 0.75})


def test_a_verdict_may_take_several_tokens():
  found = read(["Accept", "Reject"], {"Acc": 0.6, "rej": 0.2, "Rex": 0.2}, {"ept": 0.9})
  assert found == pytest.approx({"Accept": 0.75, "Reject": 0.25})


def test_1_and_10_are_told_apart():
  digits = {"1": 0.8, "9": 0.2}
  assert read(RATINGS, digits, {"0": 0.75, "\n": 0.25}) == pytest.approx(
    {"10": 0.6, "1": 0.2, "9": 0.2}
  )
  assert read(RATINGS, digits, {".": 0.75, "0": 0.25}) == pytest.approx(
    {"1": 0.6, "10": 0.2, "9": 0.2}
  )
  # A 1 that was passed over may have been the start of 10, unless that is a token too.
  assert read(RATINGS, {"9": 0.6, "1": 0.2, "8": 0.2}) == pytest.approx({"9": 0.75, "8": 0.25})
  whole = {"9": 0.6, "10": 0.3, "1": 0.1}
  assert read(RATINGS, whole) == pytest.approx(whole)


def test_tokens_that_do_not_spell_the_reply_are_ignored():
  assert read(["A", "B"], {"<think>": 0.6, "A": 0.4}, text="B") == {"B": 1}


@pytest.mark.parametrize("verdicts", ["AB", ["A"], ["A", "a"], ["A", " B"], ["A", ""]])
def test_verdicts_must_differ(verdicts):
  with pytest.raises(ValueError, match="different verdicts"):
    check_verdicts(verdicts)
