"""Keeps a reward that raises or hangs from harming more than the samples that caused it."""

import traceback
from collections.abc import Sequence
from pathlib import Path

from rl_lm import signals
from rl_lm.errors import UserError
from rl_lm.rewards.timeouts import Overdue, call_within
from rl_lm.types import Group, Reward, Score

_HANGS_IN_A_ROW = 3
_PACKAGE = f"{Path(__file__).parents[1]}/"


class _Failed(Exception):
  """A call gave no scores."""

  def __init__(self, cause: str, hung: bool = False) -> None:
    self.score, self.hung = Score(None, error=cause), hung


class Contained:
  """A `Reward` that turns the failures of another into scores with no total.

  It raises only if call after call hangs, when waiting out the whole step would take hours.
  """

  def __init__(self, reward: Reward, name: str, timeout: float) -> None:
    self._reward, self._name, self.timeout = reward, name, timeout
    self._hangs = 0

  def __call__(self, episodes: Group) -> Sequence[Score]:
    asked_to_stop = signals.received()
    scores = self._score(episodes)
    if signals.received() and not asked_to_stop:
      # The signal may have reached the reward's child processes too, so these scores are void.
      signals.check()
      return self._score(episodes)
    return scores

  def _score(self, episodes: Group) -> Sequence[Score]:
    try:
      return self._call(episodes)
    except _Failed as failure:
      narrowed = None if failure.hung or len(episodes) == 1 else self._without_culprits(episodes)
      return narrowed or [failure.score] * len(episodes)

  def _without_culprits(self, episodes: Group) -> list[Score] | None:
    """Finds the episodes that fail alone. The rest are scored together, as a reward may compare."""
    culprits = {}
    for place, episode in enumerate(episodes):
      try:
        self._call([episode])
      except _Failed as failure:
        if failure.hung:
          return None
        culprits[place] = failure.score
    if not 0 < len(culprits) < len(episodes):
      return None
    try:
      rest = iter(self._call([e for place, e in enumerate(episodes) if place not in culprits]))
    except _Failed:
      return None
    return [culprits.get(place) or next(rest) for place in range(len(episodes))]

  def _call(self, episodes: Group) -> Sequence[Score]:
    signals.check()
    example, hangs, self._hangs = episodes[0].example.id, self._hangs + 1, 0
    what = f"Reward {self._name}, on {example},"
    try:
      return call_within(self.timeout, lambda: self._reward(episodes), what)
    except Overdue as error:
      cause = f"It timed out after {self.timeout:g} s, the reward.timeout{_place(error)}."
      if hangs == _HANGS_IN_A_ROW:
        raise UserError(
          f"{what} has hung {hangs} times in a row. {cause}\nMend it or raise reward.timeout, and "
          "the same command goes on."
        ) from None
      self._hangs = hangs
      raise _Failed(cause, hung=True) from None
    except signals.Terminated:
      raise
    except (Exception, SystemExit) as error:  # Code that a model wrote may well call exit().
      raise _Failed(f"{type(error).__name__}: {error}{_place(error)}") from None


def _place(error: BaseException) -> str:
  """Names the line that the user's function had reached."""
  for frame in traceback.extract_tb(error.__traceback__):
    if not frame.filename.startswith(_PACKAGE) and "concurrent" not in frame.filename:
      return f" (at {Path(frame.filename).name}:{frame.lineno})"
  return ""
