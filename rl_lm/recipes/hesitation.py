"""The warm start for Reinforced Hesitation (arXiv 2511.11500).

RL can only strengthen what the policy sometimes does, so a model that never abstains must first
be shown how.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.rewards import ABSTENTION
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Example


def with_abstentions(examples: Sequence[Example], config: ConfigDict) -> Sequence[Example]:
  """Replaces answers by the abstention at `supervised.abstain_rates`: one, or one a level."""
  rates, field = config.supervised.abstain_rates, config.eval.level_field
  if not rates or not examples:
    return examples
  levels = [example.fields.get(field, "") if len(rates) > 1 else "" for example in examples]
  ordered = sorted(set(levels), key=lambda level: (len(str(level)), str(level)))
  if len(ordered) != len(rates):
    raise UserError(
      f"supervised.abstain_rates has {len(rates)} rates, but the column {field!r} has the levels "
      f"{ordered}. Give one rate, or one for each level."
    )
  rate_of = dict(zip(ordered, rates, strict=True))
  abstention = ABSTENTION
  if config.reward.answer_format == "tags":
    abstention = f"<think>I am not sure.</think><answer>{ABSTENTION}</answer>"
  draws = np.random.default_rng((config.seed, Stream.ABSTENTION)).random(len(examples))
  return [
    dataclasses.replace(example, answer=abstention) if draw < rate_of[level] else example
    for example, level, draw in zip(examples, levels, draws, strict=True)
  ]
