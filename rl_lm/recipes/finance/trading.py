"""Walks a trader through a block of days, and records each decision for the audit trail."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_lm.recipes.finance.market import Day, recent
from rl_lm.recipes.finance.measures import POSITIONS, net_return
from rl_lm.rollout.seeds import Stream


class Decision(NamedTuple):
  """A trader takes the position with the highest chance.

  Attributes:
    chances: Of short, flat and long.
    inputs: All that they were computed from, as JSON values.
    lm_calls: How many passes of the language model the day needs.
  """

  chances: Sequence[float]
  inputs: Mapping[str, Any] = {}
  lm_calls: int = 0


@dataclasses.dataclass(frozen=True)
class Trader:
  """A fitted agent.

  Attributes:
    decide: (the last days up to today, the position held) -> today's decision.
    version: A fingerprint of each model that it decides with.
    fitted: What else it took from the training days, as JSON values.
    lm_calls: How many passes of the language model its training needed.
  """

  decide: Callable[[Sequence[Day], int], Decision]
  version: Mapping[str, str]
  fitted: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  lm_calls: int = 0


def rule(name: str, seed: int) -> Trader:
  """Returns the baseline that is always `flat`, always `long`, or `random`."""

  def decide(window: Sequence[Day], held: int) -> Decision:
    if name != "random":
      return Decision([float(position == (name == "long")) for position in POSITIONS])
    random = np.random.default_rng((seed, Stream.RANDOM_TRADES, window[-1].close.toordinal()))
    return Decision(np.eye(len(POSITIONS))[random.integers(len(POSITIONS))].tolist())

  return Trader(decide, {"rule": name})


def trade(
  trader: Trader, days: Sequence[Day], block: range, lags: int, cost: float
) -> list[dict[str, Any]]:
  """Returns a record for each day of the block, which starts flat."""
  records, held = [], 0
  for today in block:
    decision = trader.decide(recent(days, today, lags), held)
    position, tomorrow = POSITIONS[int(np.argmax(decision.chances))], days[today + 1]
    gain = net_return(position, held, tomorrow.change, cost)
    records.append(
      {
        "time": days[today].close.isoformat(),
        "version": dict(trader.version),
        "held": held,
        **decision._asdict(),
        "position": position,
        "outcome": {"time": tomorrow.close.isoformat(), "change": tomorrow.change, "net": gain},
      }
    )
    held = position
  return records


def timed_inputs(window: Sequence[Day], text_days: int) -> dict[str, list[dict[str, Any]]]:
  """Lists the window's returns and its last days' texts, each with the time it became known."""
  texts = [text for day in recent(window, len(window) - 1, text_days) for text in day.texts]
  return {
    "returns": [{"time": day.close.isoformat(), "change": day.change} for day in window],
    "texts": [text._asdict() | {"time": text.time.isoformat()} for text in texts],
  }
