"""The warm start for Reinforced Hesitation (arXiv 2511.11500).

RL can only strengthen what the policy sometimes does, so a model that never abstains must first
be shown how.
"""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.rewards import ABSTENTION
from rl_lm.rollout.seeds import Stream
from rl_lm.types import Example


def with_abstentions(examples: Sequence[Example], config: ConfigDict) -> list[Example]:
  """Replaces answers by the abstention at `supervised.abstain_rates`, all in the graded format."""
  rates = _rates(examples, config.supervised.abstain_rates or (0.0,), config.eval.level_field)
  draws = np.random.default_rng((config.seed, Stream.ABSTENTION)).random(len(examples))
  taught = []
  for example, rate, draw in zip(examples, rates, draws, strict=True):
    answer = ABSTENTION if draw < rate else str(example.answer)
    if config.reward.answer_format == "tags" and "<answer>" not in answer:
      answer = f"<think></think><answer>{answer}</answer>"
    taught.append(dataclasses.replace(example, answer=answer))
  return taught


def _rates(examples: Sequence[Example], rates: Sequence[float], field: str) -> list[float]:
  """Gives each example the only rate, or that of its level. Levels are ordered by their number."""
  if len(rates) == 1 or not examples:
    return [rates[0]] * len(examples)
  numbers = [re.search(r"\d+", str(example.fields.get(field))) for example in examples]
  levels = [int(number[0]) for number in numbers if number]
  ordered = sorted(set(levels))
  if len(levels) < len(examples) or len(ordered) != len(rates):
    raise UserError(
      f"supervised.abstain_rates has {len(rates)} rates, so every row needs one of as many "
      f"numbered levels in its column {field!r}, which has {ordered}. Or give a single rate."
    )
  return [rates[ordered.index(level)] for level in levels]
