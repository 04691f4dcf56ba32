"""A step's numbers and samples, as they go into the logs."""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rl_lm.objectives.ratios import effective_shares
from rl_lm.rollout.wrappers import collector_metrics, is_flat
from rl_lm.types import Episode, Group, Outcome, Tally


def means(tallies: Iterable[Mapping[str, Tally]]) -> dict[str, float]:
  """Pools tallies by name. A metric with no sample is left out."""
  sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
  for metrics in tallies:
    for name, tally in metrics.items():
      sums[name] += tally
  pooled = {name: float(total / count) for name, (total, count) in sorted(sums.items()) if count}
  return pooled | effective_shares(pooled)


def rollout_metrics(groups: Sequence[Group], version: int) -> dict[str, float]:
  """Describes the batch for weights of `version`. Failed rewards are counted, but enter no mean.

  Beside the policy's own episodes, others such as ARMOR's anchors enter none either.
  """
  episodes = [episode for group in groups for episode in group]
  own = [episode for episode in episodes if not episode.off_policy]
  tallies = [_tallies(episode) for episode in own or episodes]
  tallies += [{"staleness": Tally(version - episode.version, 1)} for episode in own]
  alike = len(episodes) > 1 and is_flat(episodes)  # A critic's errors are then all there is.
  tallies += [{"flat_groups": Tally(alike or _teaches_nothing(g), 1)} for g in groups if own]
  return {
    "reward": math.nan,  # Logged as null if every reward failed.
    **means(tallies),
    **collector_metrics(episodes),
    "completion_tokens": sum(int(episode.chosen.sum()) for episode in episodes),
    "failed_rewards": sum(episode.score.total is None for episode in episodes),
  }


def _tallies(episode: Episode) -> dict[str, Tally]:
  score, length = episode.score, episode.chosen.sum()
  values = {"length": length, "truncated": episode.truncated}
  if score.total is not None:
    values |= {"reward": score.total, **{f"reward/{k}": v for k, v in score.parts.items()}}
  if score.outcome is not None:
    values |= {f"outcome/{outcome}": outcome == score.outcome for outcome in Outcome}
  if "advantage" in episode.columns:
    values["with_advantage"] = episode.columns["advantage"].any()
  tallies = {name: Tally(value, 1) for name, value in values.items()}
  if "sampler_entropy" in episode.columns:
    tallies["entropy"] = Tally(episode.columns["sampler_entropy"][episode.chosen].sum(), length)
  if {"reference_logprob", "sampler_logprob"} <= episode.columns.keys() and not episode.off_policy:
    gaps = episode.columns["sampler_logprob"] - episode.columns["reference_logprob"]
    tallies["reference_kl"] = Tally(gaps[episode.chosen].sum(), length)
  return tallies


def _teaches_nothing(group: Group) -> bool:
  """Equal rewards still give an advantage against a critic, or against the rest of the batch."""
  return is_flat(group) and not any(np.any(e.columns.get("advantage", 0)) for e in group)


def sample_records(groups: Sequence[Group], shown: int) -> list[dict[str, Any]]:
  """Returns the lines of the first `shown` groups, and of every episode whose reward failed."""
  return [
    sample_record(episode)
    for place, group in enumerate(groups)
    for episode in group
    if place < shown or episode.score.total is None
  ]


def sample_record(episode: Episode) -> dict[str, Any]:
  """Returns an episode as a line of a samples file."""
  example, score = episode.example, episode.score
  return {
    "example": example.id,
    "prompt": example.prompt,
    "completion": episode.text,
    "answer": example.answer,
    "truncated": episode.truncated,
    "reward": score.total,
    "parts": dict(score.parts),
    "outcome": score.outcome,
    **({"unshaped": score.unshaped} if score.unshaped is not None else {}),
    **({"media": [medium.name for medium in example.media]} if example.media else {}),
    **({"messages": list(episode.messages)} if episode.messages else {}),
    **({"off_policy": True} if episode.off_policy else {}),
    **({"set_aside": True} if episode.set_aside else {}),
    **({"error": score.error} if score.error else {}),
  }
