"""The causality check: with another future, the decisions so far must stay as they were."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_lm.recipes.finance.market import Market, Text, volatility
from rl_lm.recipes.finance.synthetic import headline
from rl_lm.rollout.seeds import Stream


def with_other_future(market: Market, today: int, seed: int) -> Market:
  """Replaces every return and text after the close of `today` by noise."""
  random = np.random.default_rng((seed, Stream.OTHER_FUTURE))
  noise = volatility(market.days) * random.normal(size=len(market.closes) - today - 1)
  # By chance alone, a leak of tomorrow's direction would pass half of the time.
  noise[0] = abs(noise[0]) * (-1 if market.changes[today + 1] >= 0 else 1)
  texts = [
    text if text.time <= market.closes[today] else text._replace(text=random.bytes(4).hex())
    for text in market.texts
  ]
  return Market(market.closes, np.r_[market.changes[: today + 1], noise], texts)


def with_leak(market: Market, seed: int) -> Market:
  """Plants a look-ahead leak: each day's only text is a headline written from the next return."""
  random, minute = np.random.default_rng((seed, Stream.HEADLINES)), datetime.timedelta(minutes=1)
  texts = [
    Text(close - minute, headline(1 if change >= 0 else -1, random), "planted leak")
    for close, change in zip(market.closes, market.changes[1:], strict=False)
  ]
  return Market(market.closes, market.changes, texts)


def first_difference(
  real: Sequence[Mapping[str, Any]], rerun: Sequence[Mapping[str, Any]]
) -> str | None:
  """Says where the rerun's records first depart from the real ones, in all but their outcome.

  A position alone often survives a leak. The inputs, the chances and the model's version do not.
  """
  for ours, other in zip(real[: len(rerun)], rerun, strict=True):
    if keys := [key for key in ours if key != "outcome" and ours[key] != other[key]]:
      return f"{', '.join(keys)} differed at {ours['time']}"
  return None
