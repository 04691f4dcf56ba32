"""The agents in which RL trains a small policy: feature-based, auxiliary-based and two controls."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.agents import Agent, PpoOptions
from rl_lm.agents.network import action_logprobs
from rl_lm.agents.stage import train_agent
from rl_lm.checkpoints.export import fingerprint
from rl_lm.recipes.finance.language import ToneReader
from rl_lm.recipes.finance.market import Day, recent, volatility
from rl_lm.recipes.finance.measures import POSITIONS, net_return
from rl_lm.recipes.finance.options import FinanceOptions
from rl_lm.recipes.finance.trading import Decision, Trader, timed_inputs
from rl_lm.training.stage import Stage

_EPISODE_DAYS = 64
_LEAST_DEVIATION = 0.01  # Of tones, so that rounding is never blown up into a signal.


@dataclasses.dataclass(frozen=True)
class DayTone:
  """A day's mean tone, standardised, as a model may call nearly every text good, or bad."""

  reader: ToneReader
  mean: float
  deviation: float

  @classmethod
  def fitted(cls, reader: ToneReader, days: Sequence[Day]) -> "DayTone":
    """Takes the mean and the deviation from those of the days that have a text."""
    reader([text for day in days for text in day.texts])  # In one batch.
    reader.save()
    tones = [float(np.mean(reader(day.texts))) for day in days if day.texts] or [0.0]
    return cls(reader, float(np.mean(tones)), max(float(np.std(tones)), _LEAST_DEVIATION))

  def __call__(self, day: Day) -> float:
    """A day with no text counts as average."""
    if not day.texts:
      return 0.0
    return (sum(self.reader(day.texts)) / len(day.texts) - self.mean) / self.deviation


@dataclasses.dataclass(frozen=True)
class Features:
  """A window of days as numbers: its returns, and perhaps its tones or today's words.

  Attributes:
    lags: The length of a whole window. A shorter one is padded with zeros.
    scale: Divides the returns.
    words: Each has an input that says whether it is in today's texts.
    tone: Gives an input for each day.
  """

  lags: int
  scale: float
  words: Sequence[str] = ()
  tone: DayTone | None = None

  def __call__(self, window: Sequence[Day]) -> list[float]:
    padding = [0.0] * (self.lags - len(window))
    found = padding + [day.change / self.scale for day in window]
    if self.tone:
      found += padding + [self.tone(day) for day in window]
    today = words_of(window[-1]) if self.words else set()
    return found + [float(word in today) for word in self.words]

  def inputs(self, window: Sequence[Day]) -> dict[str, Any]:
    """Lists what they are computed from."""
    found = timed_inputs(window, self.lags if self.tone else int(bool(self.words)))
    if self.tone:
      tones = self.tone.reader([text for day in window for text in day.texts])
      found["texts"] = [x | {"tone": u} for x, u in zip(found["texts"], tones, strict=True)]
    return found


@dataclasses.dataclass
class TradingEnv:
  """Gymnasium's interface to the training days. An episode starts flat, on a random day.

  The reward is (the net return + `shaping` * the position * the day's advice) / `scale`.

  Attributes:
    features: Shape [days + 1, inputs]. The position held is appended to them.
    changes: Shape [days + 1]. The last day only pays for the one before.
    advice: Likewise.
  """

  features: np.ndarray
  changes: Sequence[float]
  advice: Sequence[float]
  cost: float
  scale: float
  shaping: float = 0.0

  def reset(self, *, seed: int) -> tuple[np.ndarray, dict[str, Any]]:
    # Starts that overhang either end are cut, so that every day is played as often.
    days = len(self.changes) - 1
    start = int(np.random.default_rng(seed).integers(1 - _EPISODE_DAYS, days))
    self._today, self._end, self._held = max(start, 0), min(start + _EPISODE_DAYS, days), 0
    return self._observation(), {}

  def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
    position = POSITIONS[action]
    gain = net_return(position, self._held, self.changes[self._today + 1], self.cost)
    reward = (gain + self.shaping * position * self.advice[self._today]) / self.scale
    self._today, self._held = self._today + 1, position
    return self._observation(), reward, False, self._today == self._end, {}

  def _observation(self) -> np.ndarray:
    return np.append(self.features[self._today], self._held)


def shaping_at(step: int, steps: int, start: float) -> float:
  """Falls in a line from `start` at step 1 to 0 at the last. A lone step has all of it."""
  return start * (1 - (step - 1) / max(steps - 1, 1))


def fit_small_agent(
  name: str,
  past: Sequence[Day],
  stage: Stage,
  reader: ToneReader,
  options: FinanceOptions,
  ppo: PpoOptions,
  seed: int,
) -> Trader:
  """Trains `prices`, `words`, `auxiliary` or `feature`. The last day only pays the one before."""
  words = commonest_words(past[:-1], options.vocabulary) if name in ("words", "auxiliary") else []
  tone = DayTone.fitted(reader, past) if name in ("auxiliary", "feature") else None
  features = Features(options.lags, volatility(past), words, tone if name == "feature" else None)
  table = np.array([features(recent(past, today, options.lags)) for today in range(len(past))])
  advice = [tone(day) if tone and name == "auxiliary" else 0.0 for day in past]
  env = TradingEnv(table, [day.change for day in past], advice, options.cost, features.scale)

  def env_at(step: int) -> TradingEnv:
    env.shaping = shaping_at(step, stage.steps, options.shaping) if name == "auxiliary" else 0.0
    return env

  agent = Agent(table.shape[1] + 1, len(POSITIONS), ppo, seed)
  train_agent(agent, stage, env_at, lambda: {"shaping": env.shaping})

  def decide(window: Sequence[Day], held: int) -> Decision:
    observation = np.array([*features(window), held], np.float32)
    logprobs = action_logprobs(agent.params, observation, np.ones(len(POSITIONS), bool))
    calls = len(window[-1].texts) if features.tone else 0
    return Decision(np.exp(logprobs).tolist(), features.inputs(window), calls)

  version, fitted = {"agent": fingerprint(agent.params)}, {"scale": features.scale, "words": words}
  if not tone:
    return Trader(decide, version, fitted)
  fitted |= {"tone_mean": tone.mean, "tone_deviation": tone.deviation}
  texts = sum(len(day.texts) for day in past)
  return Trader(decide, version | {"reader": reader.version}, fitted, texts)


def words_of(day: Day) -> set[str]:
  """Returns the words of the day's texts, in lower case."""
  return {word for text in day.texts for word in re.findall(r"\w+", text.text.lower())}


def commonest_words(days: Sequence[Day], count: int) -> list[str]:
  """Returns those that occur on the most days."""
  found = collections.Counter(word for day in days for word in words_of(day))
  return sorted(found, key=lambda word: (-found[word], word))[:count]
