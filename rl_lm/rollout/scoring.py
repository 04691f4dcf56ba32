"""Scores groups, shared out over the hosts."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from rl_lm import hosts
from rl_lm.rollout.seams import Stateful
from rl_lm.types import Group, Reward, Score


def score_groups(reward: Reward, groups: Iterable[Group]) -> list[Group]:
  """Returns the groups with their scores. Each host computes its share as the groups arrive."""
  # A reward's state is saved from the first host, which must therefore see every group.
  keeps_state = any(isinstance(f, Stateful) for f in getattr(reward, "functions", [reward]))
  scorers, arrived = 1 if keeps_state else hosts.count(), []

  def own_share() -> dict[int, Sequence[Score]]:
    begun = {}
    for place, group in enumerate(groups):
      arrived.append(group)
      if place % scorers == hosts.index():
        begun[place] = _begin(reward, group)
    return {place: finish() for place, finish in begun.items()}

  scores = {place: s for share in hosts.on_each(own_share) for place, s in share.items()}
  return [
    [dataclasses.replace(e, score=score) for e, score in zip(group, scores[place], strict=True)]
    for place, group in enumerate(arrived)
  ]


def _begin(reward: Reward, group: Group) -> Callable[[], Sequence[Score]]:
  """A reward with a method `begin` may go on in the background, as one that waits for a server."""
  if hasattr(reward, "begin"):
    return reward.begin(group)
  scores = reward(group)
  return lambda: scores
