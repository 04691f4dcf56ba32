"""Reports failed rewards, and tells an isolated failure from a persistent one."""

import reprlib
from collections.abc import Sequence

from absl import logging

from rl_lm.errors import UserError
from rl_lm.types import Group

_EXCERPT = reprlib.Repr()
_EXCERPT.maxstring = 200


def describe_failures(groups: Sequence[Group]) -> str | None:
  """Counts the failed rewards and shows the first with its sample, if there are any."""
  episodes = [episode for group in groups for episode in group]
  if not (failed := [episode for episode in episodes if episode.score.total is None]):
    return None
  return (
    f"{len(failed)} of {len(episodes)} rewards failed. {failed[0].score.error}\n"
    f"  prompt: {_EXCERPT.repr(failed[0].example.prompt)}\n"
    f"  completion: {_EXCERPT.repr(failed[0].text)}"
  )


def mostly_failed(groups: Sequence[Group]) -> bool:
  """Whether more than half of the episodes have no reward."""
  failed = [episode.score.total is None for group in groups for episode in group]
  return 2 * sum(failed) > len(failed)


class RewardFailures:
  """Warns of each step's failures, and raises if they persist. With no patience it never does."""

  def __init__(self, patience: int, steps: int) -> None:
    self._patience, self._streak = min(patience, steps), 0

  def __call__(self, groups: Sequence[Group], step: int) -> None:
    episodes = [episode for group in groups for episode in group]
    failed = sum(episode.score.total is None for episode in episodes)
    self._streak = self._streak + 1 if mostly_failed(groups) else 0
    if not failed:
      return
    report = f"Step {step}: {describe_failures(groups)}"
    # One prompt's failure may be one bad row, on which the run would be stuck for ever.
    dead = failed == len(episodes) and len({episode.example.id for episode in episodes}) > 1
    if not self._patience or not (dead or self._streak >= self._patience):
      logging.warning("%s", report)
      return
    streak = "" if dead else f"Most rewards have failed for {self._streak} steps in a row. "
    raise UserError(
      f"{report}\n{streak}Mend the reward, and the same command goes on. To go on without those "
      "samples, set reward.patience=0."
    )
