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
from rl_lm.rollout.seams import Collector, Handle, declares
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Example, Group, Outcome

_CONTROL = "correct with other media"


@declares(only_evaluates=True)
def judge_checks(collect: Collector, *, config: ConfigDict, shuffled: bool = True) -> Collector:
  """Gives each pair a group with both orders of its responses, so that a slot earns nothing.

  If `shuffled`, it also asks about each pair with another's media, for `judge_figures`.
  """
  pairs = RubricPair(**options_of(config, "rubric_pair"))

  def in_both_orders(examples: Sequence[Example], run: Handle) -> list[Group]:
    groups = collect([both for e in examples for both in (e, pairs.swapped(e))], run)
    return [[*first, *second] for first, second in zip(groups[::2], groups[1::2], strict=True)]

  def checked(examples: Sequence[Example], run: Handle) -> list[Group]:
    others = with_other_media(examples, run.seed) if shuffled else {}
    controls = in_both_orders([*others.values()], run) if others else []
    noted = [*examples]
    for place, control in zip(others, controls, strict=True):
      right = statistics.fmean(episode.score.outcome == Outcome.CORRECT for episode in control)
      noted[place] = dataclasses.replace(
        noted[place], fields={**noted[place].fields, _CONTROL: right}
      )
    return in_both_orders(noted, run)

  return checked


def judge_figures(groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
  """Returns the share of A among the verdicts A and B, and the accuracy with shuffled media."""
  records = [Record.parse(episode.text) for group in groups for episode in group]
  rows = [group[0].example.fields for group in groups]
  found = {
    "chose_a": [r.verdict == "A" for r in records if r and r.verdict in ("A", "B")],
    "shuffled_correct": [row[_CONTROL] for row in rows if _CONTROL in row],
  }
  return {name: statistics.fmean(values) if values else None for name, values in found.items()}


def with_other_media(examples: Sequence[Example], seed: int) -> dict[int, Example]:
  """Returns, by place, each example that can get other media of the same kinds, with those."""
  alike: dict[tuple[str, ...], dict[tuple[str, ...], Example]] = collections.defaultdict(dict)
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
