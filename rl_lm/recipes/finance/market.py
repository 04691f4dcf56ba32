"""One asset's closes and texts, and what of them was known on each day."""

import bisect
import dataclasses
import datetime
import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Text(NamedTuple):
  """A headline or post, the time from which it could be read, and where it came from."""

  time: datetime.datetime
  text: str
  source: str


class Day(NamedTuple):
  """What became known between the close before and this one.

  Attributes:
    close: When the day's position is taken.
    change: The price's relative change since the close before.
    texts: Oldest first.
  """

  close: datetime.datetime
  change: float
  texts: tuple[Text, ...] = ()


@dataclasses.dataclass(frozen=True)
class Market:
  """A history, in order of time. A position taken at `closes[t]` earns `changes[t + 1]`."""

  closes: Sequence[datetime.datetime]
  changes: np.ndarray
  texts: Sequence[Text]

  @functools.cached_property
  def days(self) -> list[Day]:
    """Gives each text to the first close that is not before it."""
    news: list[list[Text]] = [[] for _ in self.closes]
    for text in sorted(self.texts, key=lambda text: text.time):
      if (day := bisect.bisect_left(self.closes, text.time)) < len(news):
        news[day].append(text)
    rows = zip(self.closes, self.changes.tolist(), map(tuple, news), strict=True)
    return [Day(*row) for row in rows]

  def digest(self) -> str:
    """Changes with any time, price or text, but not with the files' names."""
    known = [(str(d.close), d.change, [(str(t.time), t.text) for t in d.texts]) for d in self.days]
    return hashlib.sha256(ascii(known).encode()).hexdigest()[:16]


def recent(days: Sequence[Day], today: int, count: int) -> Sequence[Day]:
  """Returns up to `count` days that end with `today`. An agent is shown nothing else."""
  return days[max(today + 1 - count, 0) : today + 1]


def volatility(days: Sequence[Day]) -> float:
  """Returns the standard deviation of the changes, or 1 if the price never moves."""
  return float(np.std([day.change for day in days])) or 1.0
