"""A market whose truth is known: a hidden regime drives both the headlines and the returns."""

import datetime

import numpy as np

from rl_lm.recipes.finance.market import Market, Text
from rl_lm.rollout.seeds import Stream

FLIP, HONESTY, NOISE, NEGATED = 0.1, 0.8, 0.01, 0.2
VERBS = {1: ("rise", "gain", "climb", "improve"), -1: ("fall", "drop", "slide", "weaken")}
SUBJECTS = ("sales", "profits", "orders", "margins")
# The phrases that teach tone have subjects of their own, so none is a headline of the market.
_LESSON_SUBJECTS = (
  *("bids", "fees", "rents", "deals", "shares", "prices", "yields", "exports", "volumes"),
  *("payouts", "bookings", "earnings", "revenues", "reserves", "deposits", "forecasts"),
)
_FIRST_CLOSE = datetime.datetime(2100, 1, 1, 21, tzinfo=datetime.UTC)


def draw_regimes(count: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Returns each day's regime and tone, both +-1, and its standard normal noise."""
  flips, lies, noise = np.random.default_rng((seed, Stream.MARKET)).spawn(3)
  chances = np.r_[0.5, np.full(count - 1, FLIP)]
  regimes = np.cumprod(np.where(flips.random(count) < chances, -1, 1))
  return regimes, regimes * np.where(lies.random(count) < HONESTY, 1, -1), noise.normal(size=count)


def synthetic_market(days: int, drift: float, seed: int) -> Market:
  """Returns `days` days to trade on, and the close after them. A `drift` of 0 is the null market.

  The next return is `drift` times today's regime, plus noise.
  """
  regimes, tones, noise = draw_regimes(days + 1, seed)
  closes = [_FIRST_CLOSE + datetime.timedelta(days=day) for day in range(days + 1)]
  random = np.random.default_rng((seed, Stream.HEADLINES))
  texts = [
    Text(close - datetime.timedelta(hours=1), headline(tone, random), "synthetic")
    for close, tone in zip(closes, tones.tolist(), strict=True)
  ]
  return Market(closes, drift * np.r_[0, regimes[:-1]] + NOISE * noise, texts)


def headline(tone: int, random: np.random.Generator, subjects: tuple[str, ...] = SUBJECTS) -> str:
  """Returns good news for a tone of 1 and bad for -1, such as `sales do not fall`."""
  negated = random.random() < NEGATED
  verbs = VERBS[-tone if negated else tone]
  subject, verb = subjects[random.integers(len(subjects))], verbs[random.integers(len(verbs))]
  return f"{subject} do not {verb}" if negated else f"{subject} {verb}"


def labelled_phrases(count: int, seed: int) -> list[tuple[str, int]]:
  """Returns phrases with their tones. They belong to no day, so they say nothing of any return."""
  random = np.random.default_rng((seed, Stream.TONE_LESSONS))
  return [(headline(tone, random, _LESSON_SUBJECTS), tone) for tone in (1, -1) * (count // 2)]
