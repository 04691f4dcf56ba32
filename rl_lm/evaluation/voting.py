"""Majority voting, which compares responses with one another and never with the gold answer."""

import collections
import functools
from collections.abc import Sequence

from rl_lm.rewards.checkers import Checker
from rl_lm.rewards.timeouts import Overdue
from rl_lm.rewards.verifier import VerifierError
from rl_lm.types import Outcome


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
    choice = next((first for first in candidates if same(answer, answers[first])), None)
    if choice is None and same(answer, answer):
      candidates.append(choice := place)
    cast.append(choice)
  return cast


def winner(cast: Sequence[int | None]) -> int:
  """Returns the place of the response with the most ballots. A tie goes to the earliest."""
  counts = collections.Counter(choice for choice in cast if choice is not None)
  return max(counts, key=counts.__getitem__, default=0)
