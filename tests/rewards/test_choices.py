import itertools

import pytest

from rl_lm.errors import UserError
from rl_lm.rewards.choices import check_choice, read_choice_set


@pytest.mark.parametrize(
  "answer",
  [
    *("C", "c", "(C)", "C.", "**C**", "Option C", "C) Ceftriaxone", "C\nIt fits the culture."),
    *("C. Vitamin A", "C. E. coli", "C. A 35-year-old woman", "C: RhO(D) immunoglobulin"),
    *("A is too weak, and B. cereus resists it. The answer is C.", "Answer: (c)"),
    *(r"Not (A), so \boxed{\text{C}}.", r"The answer is $\boxed{C}$"),
  ],
)
def test_one_option_is_read_from_either_side(answer):
  assert (check_choice(answer, "C"), check_choice(answer, "A")) == (True, False)
  assert check_choice("C", answer)


@pytest.mark.parametrize(
  "form",
  [
    *("{} or {}", "{}, {}", "{}/{}", "{}{}", "{} {}", "{}\n{}", "({}) ({})", "{}. Or maybe {}."),
    *("{}. Herpes\n{}. Syphilis", "{}. Herpes or {}. Syphilis", "{}) herpes {}) syphilis"),
    *("{}. herpes\n{}. syphilis", "{}. herpes or {}. syphilis", "{}. Or {}"),
    *("The answer is {}. The answer is {}.", "The answer is {} and {}", r"\boxed{{{}, {}}}"),
    *(r"\boxed{{{}}} \boxed{{{}}}", r"\boxed{{{}}} Answer: {}", r"Answer: {}. So \boxed{{{}}}"),
  ],
)
def test_naming_two_options_is_malformed_whichever_is_right(form):
  for pair, gold in itertools.product(("AC", "CA"), "ABC"):
    assert check_choice(form.format(*pair), gold) is None


@pytest.mark.parametrize("answer", ["", "A culture is needed.", "Ceftriaxone", "3"])
def test_no_letter_is_malformed(answer):
  assert check_choice(answer, "A") is None


def test_a_gold_that_is_no_letter_is_refused():
  with pytest.raises(UserError, match="multiple_choice"):
    check_choice("C", "Ceftriaxone")


@pytest.mark.parametrize(
  ("text", "letters"),
  [
    ("{B} no, <answer>{C, A}</answer>", "AC"),
    (r"\{A and C\}", "AC"),
    ("{CA}", "AC"),
    ("{B. Vitamin C}", "B"),
    ("{ }", ""),
    ("{None}", ""),
    ("{A or C}", None),
    ("{Aspirin}", None),
    (r"\frac{a}{b}", None),
    ("A, C", None),
  ],
)
def test_sets_of_letters(text, letters):
  assert read_choice_set(text) == (None if letters is None else set(letters))
