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

  It raises only if group after group hangs, when waiting out the whole step would take hours.
  """

  def __init__(self, reward: Reward, name: str, timeout: float, stop_on_hangs: bool = True) -> None:
    self._reward, self._name, self.timeout = reward, name, timeout
    self._stop_on_hangs, self._hangs = stop_on_hangs, 0

  def __call__(self, episodes: Group) -> Sequence[Score]:
    asked_to_stop = signals.received()
    scores = self._score(episodes)
    if signals.received() and not asked_to_stop:
      # The signal may have reached the reward's child processes too, so these scores are void.
      signals.check()
      return self._score(episodes)
    return scores

  def _score(self, episodes: Group) -> Sequence[Score]:
    hangs, self._hangs = self._hangs + 1, 0
    try:
      return self._call(episodes)
    except _Failed as failure:
      if len(episodes) > 1 and (narrowed := self._without_culprits(episodes)):
        return narrowed
      self._hangs = hangs * failure.hung
      if self._hangs == _HANGS_IN_A_ROW and self._stop_on_hangs:
        self._hangs = 0
        raise UserError(
          f"Reward {self._name}, on {episodes[0].example.id}, has hung on {hangs} groups in a row. "
          f"{failure.score.error}\n  completion: {episodes[0].text!r:.200}\nMend it or raise "
          "reward.timeout, and the same command goes on. To go on without those samples, add "
          "--config.reward.patience=0."
        ) from None
      return [failure.score] * len(episodes)

  def _without_culprits(self, episodes: Group) -> list[Score] | None:
    """Finds the episodes that fail alone. The rest are scored together, as a reward may compare."""
    culprits: dict[int, Score] = {}
    for place, episode in enumerate(episodes):
      try:
        self._call([episode])
      except _Failed as failure:
        if failure.hung and len(culprits) == place == 1:
          return None  # Neither of the first two gave a score, and each hang is a long wait.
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
    what = f"Reward {self._name}, on {episodes[0].example.id},"
    try:
      return call_within(self.timeout, lambda: self._reward(episodes), what)
    except Overdue as error:
      cause = f"It timed out after {self.timeout:g} s, the reward.timeout{_place(error)}."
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
