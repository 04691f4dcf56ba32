"""Collectors that wrap another."""

import collections
import statistics
from collections.abc import Iterable, Sequence

from rl_lm.errors import UserError
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.types import Episode, Example, Group, Outcome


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


def is_mixed(group: Group) -> bool:
  """Whether the policy's own episodes differ in correctness, or in reward if it has no grades.

  Shaped rewards would keep a group that differs only in its lengths.
  """
  own = [e for e in group if not e.off_policy and e.score.total is not None]
  if all(episode.score.outcome is None for episode in own):
    return not is_flat(own)
  return len({episode.score.outcome == Outcome.CORRECT for episode in own}) > 1


def dynamic_sampling(collect: Collector, *, rounds: int = 10) -> Collector:
  """Keeps only mixed groups, and refills the batch with new prompts (DAPO, arXiv 2503.14476).

  Args:
    collect: May drop groups of its own accord, which are then refilled too. If it has a method
      `keeps(group)`, that decides in place of `is_mixed`.
    rounds: The most batches of prompts to sample. After them the step takes the groups that it
      has. If there are none, it takes the last round's, so that the logs show what went wrong.
  """
  if rounds < 1:
    raise ValueError(f"rounds must be at least 1, but is {rounds}.")
  keeps = getattr(collect, "keeps", is_mixed)

  def collect_until_full(examples: Sequence[Example], run: Handle) -> list[Group]:
    size, attempt, seen = len(examples), 1, list(collect(examples, run))
    while len(kept := [group for group in seen if keeps(group)]) < size and attempt < rounds:
      seen += collect(run.more_examples(size, attempt), run)
      attempt += 1
    if not seen:
      raise UserError(f"The collector kept no group in {rounds} rounds of {size} prompts.")
    episodes = [episode for group in seen for episode in group]
    own = [episode for episode in episodes if not episode.off_policy]
    metrics = collector_metrics(episodes) | {  # The groups that were dropped count too.
      "sampling/rounds": attempt,
      "sampling/keep_rate": len(kept) / (attempt * size),
      "sampling/filled": min(len(kept) / size, 1),
      "sampling/tokens": sum(int(episode.chosen.sum()) for episode in own),
    }
    if rewards := [episode.score.total for episode in own if episode.score.total is not None]:
      metrics["sampling/reward"] = statistics.fmean(rewards)
    return [[e.with_metrics(metrics) for e in group] for group in kept[:size] or seen[-size:]]

  return collect_until_full


def collector_metrics(episodes: Iterable[Episode]) -> dict[str, float]:
  """Returns the mean of each of `Episode.metrics`, over the episodes that have it."""
  values = collections.defaultdict(list)
  for episode in episodes:
    for name, value in episode.metrics.items():
      values[name].append(value)
  return {name: statistics.fmean(found) for name, found in values.items()}
