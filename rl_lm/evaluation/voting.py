"""Majority voting, which compares responses with one another and never with the gold answer."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from rl_lm.errors import choose
from rl_lm.rewards.checkers import CHECKERS, Checker
from rl_lm.rewards.maths import boxes, check_math, marked_answer
from rl_lm.rewards.notation import usual_notation
from rl_lm.rewards.outcomes import ANSWER_FORMATS
from rl_lm.rewards.timeouts import Overdue, call_within
from rl_lm.rewards.verifier import VerifierError
from rl_lm.types import Episode, Group, Outcome
from rl_lm.user_code import resolve


def ballots(answers: Sequence[str | Outcome], check: Checker) -> list[int | None]:
  """Returns what each response votes for: the place of the first that says the same.

  Abstaining is a candidate like any answer. A malformed response has no vote, which is None.

  Args:
    answers: What the answer format read in each response.
    check: The run's checker. It is given another answer in place of the gold one.
  """

  @functools.cache
  def accepts(answer: str, other: str) -> bool:
    try:
      return bool(check(answer, other))
    except VerifierError:
      raise
    except (Exception, Overdue):  # Checkers refuse a gold answer that they cannot read.
      return False

  def same(a: str | Outcome, b: str | Outcome) -> bool:
    if isinstance(a, Outcome) or isinstance(b, Outcome):
      return a is b is Outcome.ABSTAIN
    # Both ways, or half an answer would match every answer that completes it.
    return accepts(a, b) and accepts(b, a)

  candidates: list[int] = []
  cast: list[int | None] = []
  for place, answer in enumerate(answers):
    choice = None
    if same(answer, answer):  # First, so that a runaway expression costs one deadline, not many.
      choice = next((first for first in candidates if same(answer, answers[first])), place)
    if choice == place:
      candidates.append(place)
    cast.append(choice)
  return cast


def winner(cast: Sequence[int | None]) -> int:
  """Returns the place of the response with the most ballots. A tie goes to the earliest."""
  counts = collections.Counter(choice for choice in cast if choice is not None)
  return max(counts, key=counts.__getitem__, default=0)


class Vote(NamedTuple):
  """The result of one prompt's vote.

  Attributes:
    valid: Whether each response gave an answer.
    agrees: Whether that equals the commonest one.
    winner: The place of the first response that gave that, or None if none is valid.
    candidates: How many different answers there are.
  """

  valid: list[bool]
  agrees: list[bool]
  winner: int | None
  candidates: int

  @property
  def is_scattered(self) -> bool:
    """Whether no two of several answers agree, so that the winner is merely the first."""
    return self.candidates == sum(self.valid) > 1


class Voter:
  """Holds a vote whose winner is to be trained towards, so abstaining cannot win it.

  Args:
    options: The config's section `reward`, which says how answers are read and compared.
  """

  def __init__(self, options: ConfigDict) -> None:
    self._read = choose("reward.answer_format", options.answer_format, ANSWER_FORMATS)
    self._check = resolve("reward.checker", options.checker, CHECKERS)
    self._seconds = 0 if self._check in CHECKERS.values() else options.timeout

  def __call__(self, group: Group) -> Vote:
    cast = ballots([self._answer(episode) for episode in group], self._check_in_time)
    candidates = set(cast) - {None}
    first = winner(cast) if candidates else None
    valid = [choice is not None for choice in cast]
    return Vote(valid, [c is not None and c == first for c in cast], first, len(candidates))

  def _answer(self, episode: Episode) -> str | Outcome:
    answer = self._read(episode.text)
    if isinstance(answer, Outcome):
      return Outcome.MALFORMED
    in_block = "<answer>" in episode.text.rpartition("</answer>")[0]
    if episode.truncated and not (in_block or boxes(answer)):
      return Outcome.MALFORMED  # The last number before a cut is only working.
    if self._check is not check_math:
      return answer
    if marked := marked_answer(usual_notation(answer).strip()):
      return marked  # Most equal answers are now equal texts, which are compared once.
    # Any word equals itself, and "Sure" would be the cheapest way to win every vote.
    return answer if in_block or any(map(str.isdigit, answer)) else Outcome.MALFORMED

  def _check_in_time(self, answer: str, other: str) -> bool | None:
    return call_within(self._seconds, lambda: self._check(answer, other), "reward.checker")
