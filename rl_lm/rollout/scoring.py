"""Scores groups: shared out over the hosts, and at once or in the background."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rl_lm import hosts
from rl_lm.errors import UserError
from rl_lm.rollout.queue import ExperienceQueue, Rows
from rl_lm.rollout.seams import Stateful
from rl_lm.rollout.workers import Worker
from rl_lm.types import Episode, Group, Reward, Score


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


@dataclasses.dataclass(frozen=True, eq=False)
class PendingGroup(Sequence[Episode]):
  """A group that is being scored. Looking at its episodes waits for that.

  So a collector that only passes groups on overlaps with their scoring, and one that reads the
  scores needs no change.
  """

  queue: ExperienceQueue
  rows: Rows
  reward: Reward

  @property
  def unscored(self) -> Group:
    """The episodes as they were sampled."""
    return self.rows.columns["sampled"]

  def __len__(self) -> int:
    return len(self.unscored)

  def __getitem__(self, index: Any) -> Any:
    return self.queue.read(self.rows, "scored")[index]


def score_in_background(
  queue: ExperienceQueue,
  worker: Worker,
  batch: int,
  reward: Reward,
  groups: Iterable[Group],
  count: int,
) -> list[Group]:
  """Has `worker` score each of `count` groups while the later ones are still being sampled."""

  def score() -> None:
    ready, taken = itertools.tee(
      itertools.islice(queue.consume("score", ["sampled"], batch), count)
    )
    try:
      scored = score_groups(reward, (rows.columns["sampled"] for rows in ready))
    except BaseException as error:
      queue.fail(batch, error)
      return
    for rows, group in zip(taken, scored, strict=True):
      queue.write(rows, scored=group)

  worker.submit(score)
  added = [queue.add(batch, sampled=group) for group in groups]
  if len(added) != count:
    raise UserError(f"The collector told run.score of {count} groups, but gave it {len(added)}.")
  return [PendingGroup(queue, rows, reward) for rows in added]
