"""Collectors that wrap another."""

from collections.abc import Sequence

from rl_lm.rollout.seams import Collector, Handle
from rl_lm.types import Example, Group


def is_flat(group: Group) -> bool:
  """Whether the group's rewards are all equal, so that it teaches nothing."""
  return len({episode.score.total for episode in group} - {None}) <= 1


def resample_flat(collect: Collector, retries: int = 3) -> Collector:
  """Samples each flat group's prompt again, at most `retries` times. The last try is kept."""

  def collect_again(examples: Sequence[Example], run: Handle) -> list[Group]:
    groups = list(collect(examples, run))
    for _ in range(retries):
      if flat := [place for place, group in enumerate(groups) if is_flat(group)]:
        for place, group in zip(flat, collect([examples[i] for i in flat], run), strict=True):
          groups[place] = group
    return groups

  return collect_again


WRAPPERS = {"resample_flat": resample_flat}
