"""Collectors that wrap another, and what such wrappers share."""

import collections
import dataclasses
import statistics
from collections.abc import Iterable, Sequence

from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.sampling import Request, SamplingParams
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
    collect: May drop or set aside groups of its own accord, which are then refilled too. If it has
      a method `keeps(group)`, that decides in place of `is_mixed`.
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
        mixed += (wanted := not is_aside(group) and keeps(group))
        if wanted and len(kept) < size:
          kept.append(group)
        else:
          others.append(set_aside(group))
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


def difficulty_filter(collect: Collector, *, low: float = 0.01, high: float = 0.9) -> Collector:
  """Sets aside the groups that are flat, or whose mean reward is outside [low, high].

  The batch shrinks, unless `dynamic_sampling` goes round it.
  """
  if not low <= high:
    raise ValueError(f"difficulty_filter.low ({low}) must not be above its high ({high}).")

  def keeps(group: Group) -> bool:
    return (mean := mean_merit(group)) is not None and low <= mean <= high and not is_flat(group)

  def filtered(group: Group) -> Group:
    metrics = {"difficulty/keep_rate": float(keeps(group))}
    if (mean := mean_merit(group)) is not None:
      metrics |= {
        "difficulty/too_hard": float(mean < low),
        "difficulty/too_easy": float(mean > high),
      }
    group = [group[0].with_metrics(metrics), *group[1:]]
    return group if keeps(group) else set_aside(group)

  def collect_within(examples: Sequence[Example], run: Handle) -> list[Group]:
    return [group if is_aside(group) else filtered(group) for group in collect(examples, run)]

  vars(collect_within)["keeps"] = keeps
  return collect_within


def mean_merit(group: Group) -> float | None:
  """Returns the mean reward without length terms, rounded so that it can equal a threshold."""
  merits = [episode.score.merit for episode in group if episode.score.merit is not None]
  return round(statistics.fmean(merits), 12) if merits else None


def is_aside(group: Group) -> bool:
  """Whether the group is logged, but not trained on."""
  return any(episode.set_aside for episode in group)


def set_aside(group: Group) -> Group:
  """Marks it so, and frees its hidden states, which only training reads."""

  def marked(episode: Episode) -> Episode:
    columns = {name: x for name, x in episode.columns.items() if name != "sampler_hidden"}
    return dataclasses.replace(episode, set_aside=True, columns=columns)

  return [marked(episode) for episode in group]


def as_if_sampled(
  episodes: Sequence[Episode], run: Handle, sampling: SamplingParams, config: ConfigDict | None
) -> list[Episode]:
  """Makes `sampler_logprob` the policy's under each context, for responses drawn some other way.

  A stale batch reads pi_old from that column, and so does `objective.ratio_to=sampler`.
  """
  if not episodes:
    return []
  if config and config.mesh.sampler.devices and config.rollout.max_staleness:
    # Only the sampler has this version's weights, so it reads the tokens one by one. Every text
    # holds the empty stop string, which ends the row just after them.
    sampling = dataclasses.replace(sampling, stop_strings=("",), keep_hidden=False)
    requests = [Request(e.context, e.seed, forced=tuple(e.tokens.tolist())) for e in episodes]
    logprobs = [done.logprobs for done in run.generate(requests, sampling)]
  else:
    logprobs = run.logprobs(episodes)
  return [
    episode.with_columns(sampler_logprob=logprob[: len(episode.tokens)])
    for episode, logprob in zip(episodes, logprobs, strict=True)
  ]


def collector_metrics(episodes: Iterable[Episode]) -> dict[str, float]:
  """Returns the mean of each of `Episode.metrics`, over the episodes that have it."""
  values = collections.defaultdict(list)
  for episode in episodes:
    for name, value in episode.metrics.items():
      values[name].append(value)
  return {name: statistics.fmean(found) for name, found in values.items()}
