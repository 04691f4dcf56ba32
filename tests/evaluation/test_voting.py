import dataclasses

import pytest

from rl_lm.config import default_config
from rl_lm.evaluation.voting import Vote, Voter, ballots, winner
from rl_lm.rewards.checkers import CHECKERS
from rl_lm.rewards.timeouts import Overdue
from rl_lm.rewards.verifier import VerifierError
from rl_lm.types import Outcome
from tests.helpers import episode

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


def test_an_answer_that_stalls_the_checker_is_tried_once():
  stalls = []

  def check(answer, other):
    if "tower" in (answer, other):
      stalls.append(other)
      raise Overdue
    return answer == other

  assert ballots(["1", "2", "tower", "2", "tower"], check) == [0, 1, None, 1, None]
  assert stalls == ["tower"]


def vote(*texts, truncated=False, **options):
  config = default_config()
  config.reward.update(options)
  group = [dataclasses.replace(episode([0], [0]), text=t, truncated=truncated) for t in texts]
  return Voter(config.reward)(group)


def test_equivalent_answers_outvote_the_commonest_text_and_abstaining_has_no_vote():
  halves = r"So \boxed{\frac{1}{2}}.", "1+1=2 parts, and the answer is 0.5", r"\fbox{2/4}"
  found = vote(*["I don't know"] * 4, "#### 3", "#### 3", *halves, "no idea at all")
  assert found == Vote([False] * 4 + [True] * 5 + [False], [False] * 6 + [True] * 3 + [False], 6, 2)


def test_a_word_is_a_maths_answer_only_if_it_is_marked():
  found = vote("Sure", "Sure</answer>", r"so \boxed{}", "<answer>odd</answer>", r"\boxed{\pi}", "7")
  assert found.valid == [False] * 3 + [True] * 3


def test_a_cut_response_votes_only_with_a_closed_answer():
  texts = "3+4=7", r"\boxed{7", r"\boxed{7} since 3", "<answer>7</answer> since 3"
  assert vote(*texts, truncated=True).agrees == [False, False, True, True]
  assert vote(*texts[:2], truncated=True) == Vote([False] * 2, [False] * 2, None, 0)


def test_the_vote_reads_answers_as_the_reward_does():
  tagged = [f"<think>hm</think><answer>{city}</answer>" for city in ("Rome", "Paris", "paris.")]
  found = vote("Rome", *tagged, answer_format="tags", checker="exact")
  assert found == Vote([False, True, True, True], [False, False, True, True], 2, 2)
