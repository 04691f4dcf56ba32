"""Evaluates a judge in both orders, and with its media shuffled."""

import collections
import dataclasses
import statistics
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.recipes.omni_rrm.record import Record
from rl_lm.recipes.omni_rrm.rows import RubricPair
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Episode, Example, Group, Outcome


def judge_checks(collect: Collector, *, config: ConfigDict, shuffled: bool = True) -> Collector:
  """Gives each pair a group with both orders of its responses, so that a slot earns nothing.

  Its metrics are `chose_a`, the accuracies `hard_correct` and `easy_correct`, and if `shuffled`,
  `shuffled_correct`: the accuracy when each pair has another's media. That should be chance.
  """
  pairs = RubricPair(**options_of(config, "rubric_pair"))

  def in_both_orders(examples: Sequence[Example], run: Handle) -> list[Group]:
    groups = collect([both for e in examples for both in (e, pairs.swapped(e))], run)
    return [[*first, *second] for first, second in zip(groups[::2], groups[1::2], strict=True)]

  def checked(examples: Sequence[Example], run: Handle) -> list[Group]:
    groups = [[_noted(episode) for episode in group] for group in in_both_orders(examples, run)]
    others = with_other_media(examples, run.seed) if shuffled else {}
    controls = in_both_orders([*others.values()], run) if others else []
    for place, control in zip(others, controls, strict=True):
      metrics = {"shuffled_correct": statistics.fmean(map(_is_right, control))}
      groups[place] = [episode.with_metrics(metrics) for episode in groups[place]]
    return [*groups]

  return checked


vars(judge_checks).update(only_evaluates=True)


def with_other_media(examples: Sequence[Example], seed: int) -> dict[int, Example]:
  """Returns, by place, each example that can get other media of the same kinds, with those."""
  alike = collections.defaultdict(dict)
  for example in examples:
    alike[tuple(m.kind for m in example.media)][tuple(m.digest for m in example.media)] = example
  random, others = np.random.default_rng((seed, Stream.SHUFFLED_MEDIA)), {}
  pools = {kinds: [*distinct.values()] for kinds, distinct in alike.items() if len(distinct) > 1}
  for place, example in enumerate(examples):
    if pool := pools.get(tuple(m.kind for m in example.media)):
      media, own = example.media, [m.digest for m in example.media]
      while [m.digest for m in media] == own:
        media = pool[random.integers(len(pool))].media
      others[place] = dataclasses.replace(example, media=media)
  return others


def _noted(episode: Episode) -> Episode:
  record, level, metrics = Record.parse(episode.text), episode.example.fields["level"], {}
  if record and record.verdict in ("A", "B"):
    metrics["chose_a"] = float(record.verdict == "A")
  if level in ("hard", "easy"):
    metrics[f"{level}_correct"] = _is_right(episode)
  return episode.with_metrics(metrics)


def _is_right(episode: Episode) -> float:
  return float(episode.score.outcome == Outcome.CORRECT)
