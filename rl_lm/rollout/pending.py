"""Scores groups in the background, for a run that samples ahead."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from rl_lm.errors import UserError
from rl_lm.rollout.queue import ExperienceQueue, Rows
from rl_lm.rollout.scoring import score_groups
from rl_lm.rollout.workers import Worker
from rl_lm.types import Episode, Group, Reward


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
