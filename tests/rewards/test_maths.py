from concurrent.futures import ThreadPoolExecutor

import pytest

from rl_lm.errors import UserError
from rl_lm.rewards import math_correct, maths


@pytest.mark.parametrize(
  "ending",
  [
    "So she makes $18 every day.",
    "She sells 9 eggs at $2 each, so she makes $18 every day.",
    r"She makes \$18.00.",
    "**18**",
    "The total is *18*.",
    "The answer is 18!",
    "The answer is 18 (twice 9).",
    r"\boxed{18}",
    r"So we get \(\boxed{18 \text{ eggs}}\), from 9 ducks.",
    "#### 18",
    "#### 18\nQuestion 2: Tom has 5 apples",
    "#### 2. Multiply\nThat gives 18.",
    "9 * 2 = $<<9*2=18>>18\nA: 18",
    "To answer this, take 16 eggs.\nShe makes $18.",
    "The answer is 18.\nCheck: half of it is 9.",
    "**Answer:** Janet makes $18 from 9 eggs.",
  ],
)
def test_reads_ordinary_endings(ending):
  for text in (ending, f"There are 16 - 7 = 9 eggs.\n{ending}"):
    assert [math_correct(text, gold) for gold in ("18", "9", "16", "2")] == [True] + [False] * 3


@pytest.mark.parametrize(
  ("gold", "right", "wrong"),
  [
    ("025", "It is 25.", "It is 250."),
    ("1,000", "1000.0", "1"),
    (r"\frac{1}{2}", "0.5", "2"),
    ("3 * 6 = <<3*6=18>>18, less 1\n#### 17", "17", "18"),
    ("Half of 3\nA: 1.5", "3/2", "3"),
    (r"From $x = 2$ we get $\boxed{\frac{\sqrt{8}}{2}}$ in 3 steps.", r"\sqrt{2}", "3"),
    ("2", r"\sqrt{4}", r"2\sqrt{3}"),
    (r"2\sqrt{3}", r"The side is \sqrt{12}.", "The side is 2."),
    ("-18", "She ends on -$18.", "She ends on $18."),
    ("-18", "It is \u221218.", "18"),
    ("1e-05", "0.00001", "5"),
    ("(1, 2)", r"\boxed{\left(1,2\right)}", r"\boxed{(2, 1)}"),
    ("18", r"\boxed{18}, so \boxed{18}", r"\boxed{17} or \boxed{18}"),
    ("1.5E+03", "1500", "1.5"),
    (r"1.6\times10^{-19}", r"\boxed{1.6e-19}", r"\boxed{3.2\times10^{-19}}"),
    (".0000672", r"\boxed{6.72\times10^{-5}}", "0.0000673"),
    (r"\frac{1}{2^{99}}", "2^{-99}", r"\frac{1}{2^{98}}"),
    ("0", r"\sqrt{2}+\sqrt{3}-\sqrt{5+2\sqrt{6}}+0", "0.0000001"),
    ("52_8", r"\boxed{52}", r"\boxed{52_{9}}"),
    (r"-\frac{5}{3}.", r"It is $-\frac53$.", r"\frac53"),
    (r"\text{(B)}", "Of the 4, the answer is (B).", "Not B. The answer is C."),
    ("(-1,6)", "Halve (-2, 12).\nThe answer is: (-1,6).", "The answer is (-1, 5)."),
    ("2x+1", "Add 1, so the answer is 2x + 1.", "The answer is 2x."),
    (r"30^\circ.", r"\boxed{30^\circ.}", r"\boxed{.}"),
    ("25", r"\boxed{25\%}", r"\boxed{2500.5\%}"),
    ("12.5", r"\boxed{12.5\%}", r"\boxed{1.25\%}"),
    (r"12.5\%", "12.5", r"1250\%"),
    (r"0.0001\%", "0.0001", "0.0001004"),
    ("true", "True", "False"),
    ("\u20137", "-7", "7"),
    ("€1\u00a0000.5", r"\boxed{1\,000.50}", "1"),
    ("2√3", r"\sqrt{12}", "2"),
    ("2½", r"So #### \frac{5}{2}", "1"),
    (r"So $\boxed 5$ of the 7.", r"I put it in \boxed{}: $\fbox{5}$ of 7.", "7"),
    (18, "18", ""),
  ],
)
def test_reads_each_form_of_gold(gold, right, wrong):
  assert math_correct(right, gold) is True
  assert math_correct(wrong, gold) is False


@pytest.mark.parametrize(
  "gold",
  [
    "",
    " .",
    None,
    "NaN",
    "N/A",
    "???",
    r"\frac{1}{",
    r"\left( 0, \frac{1",
    "\frac{1}{2}",
    "see the next page",
  ],
)
def test_unreadable_gold_is_an_error(gold):
  with pytest.raises(UserError, match="gold answer"):
    math_correct("18", gold)


def test_plain_integers_need_no_worker(monkeypatch):
  monkeypatch.setattr(maths, "_VERIFIER", None)
  assert math_correct("So:\n#### 1,000", r"It is $\boxed{01000}$.")
  assert not math_correct("9" * 5000, "18")


def test_threads_get_their_own_verdicts():
  def grade(n):
    return math_correct(rf"It is $\frac{{{2 * n}}}{{2}}$.", str(n + n % 2))

  with ThreadPoolExecutor(4) as pool:
    assert list(pool.map(grade, range(16))) == [grade(n) for n in range(16)] == [True, False] * 8
