"""Seeded properties of the answer parsers."""

import contextlib
import random
from fractions import Fraction

import pytest

from rl_lm.errors import UserError
from rl_lm.rewards import ABSTENTION, math_correct, maths
from rl_lm.rewards.checkers import CHECKERS, check_exact, check_integer, fold
from rl_lm.rewards.notation import plain_number
from rl_lm.rewards.outcomes import read_free, read_tags
from rl_lm.types import Outcome

PIECES = (
  *(r"\boxed", r"\fbox", r"\frac", "{", "}", r"\{", "\\", "####", "A:", "$", "\n", " ", "\u00a0"),
  *("0", "17", "1,000", "e", "-", ".", ",", "_", "½", "√", "²", "\u0663", "\x00", "answer is B"),
  *("<think>", "</think>", "<answer>", "</answer>", ABSTENTION, "Ava is a knight"),
)
WORDS = ("So", "we", "get", "12", "3.5", "x=4,", r"\frac{1}{2}", "eggs.", "\n", "#### Step 2:")


@pytest.fixture(params=range(3))
def pick(request):
  return random.Random(request.param)


def noise(pick, pieces=PIECES, separator=""):
  return separator.join(pick.choices(pieces, k=pick.randrange(12)))


def spelled(pick, number):
  digits = pick.choice([f"{abs(number)}", f"{abs(number):,}", f"00{abs(number)}"])
  return "-" * (number < 0) + digits + pick.choice(["", ".", ".0"])


def test_a_marked_integer_is_right_exactly_when_it_is_equal(pick, monkeypatch):
  monkeypatch.setattr(maths, "_VERIFIER", None)
  marks = (lambda text: f"\n#### {text}", lambda text: f"\nA: {text}", r" $\boxed{{{}}}$.".format)
  for _ in range(300):
    gold = pick.randint(-(10 ** pick.randrange(25)), 10 ** pick.randrange(25))
    given = pick.choice([gold, gold, -gold, gold + 1, 10 * gold])
    texts = [noise(pick, WORDS, " ") + pick.choice(marks)(spelled(pick, n)) for n in (given, gold)]
    assert math_correct(*texts) == (given == gold), texts
    assert check_integer(spelled(pick, given), texts[1]) == (given == gold), texts


def test_fractions_are_right_exactly_when_they_are_equal(pick):
  forms = (r"\boxed{{\frac{{{}}}{{{}}}}}", r"The answer is $\dfrac{{{}}}{{{}}}$.", "{}/{}")
  for _ in range(10):
    top, bottom, scale = pick.randint(1, 99), pick.randint(2, 10 ** pick.randint(1, 20)), 3
    given = top * scale + pick.choice([0, 1]), bottom * scale
    verdict = math_correct(pick.choice(forms).format(*given), forms[0].format(top, bottom))
    assert verdict == (Fraction(*given) == Fraction(top, bottom)), (given, top, bottom)


def test_a_printed_float_keeps_its_value(pick):
  for _ in range(300):
    value = pick.uniform(-10, 10) * 10.0 ** pick.randint(-200, 200)
    assert float(plain_number(f"{value:.17E}")) == value


def test_no_text_breaks_a_parser(pick, monkeypatch):
  monkeypatch.setattr(maths._VERIFIER, "verify", lambda answer, gold: None)
  for _ in range(500):
    text, gold = noise(pick), noise(pick)
    assert read_free(text) and read_tags(text), text
    with contextlib.suppress(UserError):
      assert maths.gold_answer(gold).strip(), gold
    for check in CHECKERS.values():
      with contextlib.suppress(UserError):
        assert check(text, gold) in (True, False, None), (text, gold)


def test_thinking_never_changes_a_tagged_answer(pick):
  for _ in range(300):
    answer = pick.choice(["18", ABSTENTION, f"18 or {ABSTENTION}"])
    expected = {"18": "18", ABSTENTION: Outcome.ABSTAIN}.get(answer, Outcome.MALFORMED)
    thought = noise(pick)
    text = f"<think>{thought}</think><answer> {answer}\n</answer>"
    assert read_free(text) == expected, text
    assert read_tags(text) == (Outcome.MALFORMED if "<" in thought else expected), text


def test_exact_answers_ignore_only_what_is_folded(pick):
  for _ in range(300):
    gold = noise(pick, ("Zoë", "it's", "New", "7"), " ") + " end"
    typed = gold.replace("ë", "e\u0308").replace("'", "\u2019").replace(" ", "\u00a0 ").upper()
    assert check_exact(f"{typed}.", gold) and fold(fold(typed)) == fold(typed), typed
    assert check_exact(f"{typed} x", gold) is False
