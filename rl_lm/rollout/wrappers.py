"""Collectors that wrap another."""

import collections
import dataclasses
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
    if len(groups := list(collect(examples, run))) != len(examples):
      raise UserError("List resample_flat before any collector that adds or drops groups.")
    for _ in range(retries):
      if flat := [place for place, group in enumerate(groups) if is_flat(group)]:
        for place, group in zip(flat, collect([examples[i] for i in flat], run), strict=True):
          groups[place] = group
    return groups

  vars(collect_again)["keeps"] = getattr(collect, "keeps", is_mixed)  # For `dynamic_sampling`.
  return collect_again


def is_mixed(group: Group) -> bool:
  """Whether the policy's own episodes differ in being right, abstaining or neither.

  Without such grades the rewards decide, but not terms like a length penalty.
  """
  own = [e for e in group if not e.off_policy and e.score.total is not None]
  if all(episode.score.outcome is None for episode in own):
    return len({episode.score.merit for episode in own}) > 1
  outcomes = [episode.score.outcome for episode in own]
  return len({(o == Outcome.CORRECT, o == Outcome.ABSTAIN) for o in outcomes}) > 1


def dynamic_sampling(collect: Collector, *, rounds: int = 10) -> Collector:
  """Keeps only mixed groups, and refills the batch with new prompts (DAPO, arXiv 2503.14476).

  The other groups follow the kept ones, marked `set_aside`.

  Args:
    collect: May drop groups of its own accord, which are then refilled too. If it has a method
      `keeps(group)`, that decides in place of `is_mixed`.
    rounds: The most batches of prompts to sample. After them the step takes the groups that it has.
  """
  if rounds < 1:
    raise ValueError(f"rounds must be at least 1, but is {rounds}.")
  if getattr(collect, "group_size", None) == 1:
    raise ValueError("A group of one is never mixed. Raise rollout.group_size.")
  keeps = getattr(collect, "keeps", is_mixed)

  def collect_until_full(examples: Sequence[Example], run: Handle) -> list[Group]:
    size, attempt, mixed = len(examples), 0, 0
    kept: list[Group] = []
    others: list[Group] = []
    while len(kept) < size and attempt < rounds:
      for group in collect(run.more_examples(size, attempt) if attempt else examples, run):
        mixed += (wanted := keeps(group))
        if wanted and len(kept) < size:
          kept.append(group)
        else:
          others.append([_set_aside(episode) for episode in group])
      attempt += 1
    if not (groups := kept + others):
      raise UserError(f"The collector kept no group in {rounds} rounds of {size} prompts.")
    own = [episode for group in groups for episode in group if not episode.off_policy]
    metrics = {
      "sampling/rounds": attempt,
      "sampling/keep_rate": mixed / (attempt * size),
      "sampling/filled": len(kept) / size,
      "sampling/tokens": sum(int(episode.chosen.sum()) for episode in own),
    }
    return [[episode.with_metrics(metrics) for episode in group] for group in groups]

  return collect_until_full


def _set_aside(episode: Episode) -> Episode:
  """Also frees its hidden states, which only training reads."""
  columns = {name: x for name, x in episode.columns.items() if name != "sampler_hidden"}
  return dataclasses.replace(episode, set_aside=True, columns=columns)


def collector_metrics(episodes: Iterable[Episode]) -> dict[str, float]:
  """Returns the mean of each of `Episode.metrics`, over the episodes that have it."""
  values = collections.defaultdict(list)
  for episode in episodes:
    for name, value in episode.metrics.items():
      values[name].append(value)
  return {name: statistics.fmean(found) for name, found in values.items()}
