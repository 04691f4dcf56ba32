import pytest

from rl_lm.evaluation.voting import ballots, winner
from rl_lm.rewards.checkers import CHECKERS
from rl_lm.rewards.verifier import VerifierError
from rl_lm.types import Outcome

ABSTAIN, MALFORMED = Outcome.ABSTAIN, Outcome.MALFORMED


@pytest.mark.parametrize(
  ("checker", "answers", "expected"),
  [
    ("integer", ["7", "1000", "1,000", "seven", "7"], [0, 1, 1, None, 0]),
    ("exact", [ABSTAIN, "Paris.", MALFORMED, "paris", ABSTAIN], [0, 1, None, 1, 0]),
    ("exact", ["abstain", ABSTAIN], [0, 1]),
    ("math", ["3", r"So \boxed{\frac{1}{2}}", "0.5", "The answer is 1/2."], [0, 1, 1, 1]),
    (
      "knights_knaves",
      ["A is a knight", "A is a knight, B is a knave", "(1) b is a knave (2) a is a knight"],
      [0, 1, 1],
    ),
  ],
)
def test_equal_answers_are_one_candidate(checker, answers, expected):
  assert ballots(answers, CHECKERS[checker]) == expected


@pytest.mark.parametrize(
  ("cast", "expected"),
  [([0, 1, 1], 1), ([0, 1, 1, 0], 0), ([None, None, 2], 2), ([None, None], 0)],
)
def test_the_commonest_wins_and_ties_go_to_the_first(cast, expected):
  assert winner(cast) == expected


def test_a_broken_verifier_is_not_taken_for_a_verdict():
  def broken(answer, gold):
    raise VerifierError("gone")

  with pytest.raises(VerifierError):
    ballots(["1"], broken)
