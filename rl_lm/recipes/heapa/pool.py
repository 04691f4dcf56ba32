"""The bounded pool, its archive and its lineage. It knows records by number, and no text."""

import base64
import collections
import enum
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rl_lm.recipes.heapa import lineage
from rl_lm.recipes.heapa.heap import MinMaxHeap
from rl_lm.types import NO_ID


class Place(enum.IntEnum):
  """Where a record is. The first three make up the pool."""

  COLD = 0
  LOW = 1
  HIGH = 2
  DRAWN = 3
  ARCHIVE = 4
  EVICTED = 5


# `turn` says when a record came to its place. A `score` of NaN is none.
_RECORD = np.dtype(
  [("place", "u1"), ("turn", "<i8"), ("score", "<f8"), ("parent", "<i8"), ("difficulty", "<f8")]
)


class Pool:
  """A queue of unscored records, and two heaps of harder and easier ones that meet at a boundary.

  One table holds all the state. The queue, the heaps and the lists only index it.

  Args:
    originals: How many records it starts with, all unscored.
    capacity: The most that the queue and the heaps hold together.
    low_fraction: The share of the scored records that lies below the boundary.
    random: Shuffles the queue. Without it the records queue by number.
  """

  _table: np.ndarray
  _size: int  # The table's later rows are spare.
  _turns: int
  _evicted: int
  _archive: list[int]

  def __init__(
    self,
    originals: int,
    capacity: int,
    low_fraction: float = 0.5,
    random: np.random.Generator | None = None,
  ) -> None:
    self._capacity, self._low_fraction = capacity, low_fraction
    table = np.full(originals, np.array((Place.COLD, 0, math.nan, NO_ID, 1.0), _RECORD))
    table["turn"] = random.permutation(originals) if random else np.arange(originals)
    self._index(table, turns=originals, evicted=0)

  def __len__(self) -> int:
    return len(self._cold) + len(self._low) + len(self._high)

  @property
  def room(self) -> int:
    """How many more records fit before one is evicted."""
    return self._capacity - len(self)

  def place(self, record: int) -> Place:
    """Returns where the record is."""
    return Place(self._table["place"][record])

  def score(self, record: int) -> float:
    """Returns the record's score, or NaN."""
    return float(self._table["score"][record])

  def describe(self) -> dict[str, float]:
    """Returns the parts' sizes, and the score just above the boundary."""
    sizes = {"pool": len(self), "cold": len(self._cold), "archive": len(self._archive)}
    boundary = {"boundary": self._high.least()[0]} if self._high else {}
    return {**sizes, "evicted": self._evicted, **boundary}

  def draw(self, count: int, random: np.random.Generator, mixed: bool = False) -> list[int]:
    """Takes out at most `count` records: unscored ones, then half of those nearest the boundary.

    If `mixed`, half of the scored records that it takes are the easiest ones.
    """
    drawn = [self._cold.popleft() for _ in range(min(count, len(self._cold)))]
    missing = min(count - len(drawn), len(self))
    easy = missing // 2 if mixed else 0
    drawn += [(self._high or self._low).pop_greatest()[-1] for _ in range(easy)]
    near = [
      self._low.pop_greatest()[-1]
      if not self._high or (turn % 2 and self._low)
      else self._high.pop_least()[-1]
      for turn in range(min(2 * (missing - easy), len(self)))
    ]
    chosen = set(random.permutation(len(near))[: missing - easy].tolist())
    for place, record in enumerate(near):
      if place in chosen:
        drawn.append(record)
      else:
        self._file(record, self.score(record))
    self._rebalance()
    for record in drawn:
      self._move(record, Place.DRAWN, self.score(record))
    return drawn

  def archive(self, record: int, score: float) -> None:
    """Sets a drawn record aside until the next refill, with its new score."""
    self._move(record, Place.ARCHIVE, score)
    self._archive.append(record)

  def add_child(self, parent: int, parent_score: float, difficulty: float) -> int:
    """Inserts a new record, whose score is guessed from its parent's, and returns its number."""
    if (record := self._size) == len(self._table):
      self._table = np.concatenate([self._table, np.zeros(record + 1, _RECORD)])
    self._table[record] = (Place.DRAWN, 0, math.nan, parent, difficulty)
    self._size += 1
    self._children[parent].append(record)
    self._insert(record, lineage.clip(lineage.scale(parent_score, difficulty)))
    return record

  def refill(self, random: np.random.Generator, refresh: str = "path") -> int:
    """Reinserts the archive, with scores refreshed by `path`, `child` or `none`. Says how many."""
    archive, self._archive = self._archive, []
    scores = lineage.refreshed(
      archive,
      {} if refresh == "none" else self._children,
      self.score,
      lambda record: float(self._table["difficulty"][record]),
      by_leaves=refresh == "path",
    )
    for record in random.permutation(archive).tolist():
      self._insert(record, scores[record])
    return len(archive)

  def get_state(self) -> dict[str, Any]:
    """Returns the state as JSON values."""
    return self._state(self._size, self._turns, self._evicted, {})

  def snapshot_state(self) -> Callable[[], dict[str, Any]]:
    """Copies nothing now. Until the next call, each record is noted before it first changes."""
    self._before: dict[int, Any] = {}
    return functools.partial(self._state, self._size, self._turns, self._evicted, self._before)

  def set_state(self, state: Mapping[str, Any]) -> None:
    """Restores it."""
    table = np.frombuffer(base64.b64decode(state["table"]), _RECORD).copy()
    self._index(table, state["turns"], state["evicted"])

  def _state(self, size: int, turns: int, evicted: int, old: Mapping[int, Any]) -> dict[str, Any]:
    table = self._table.copy()
    for record, row in old.items():
      table[record] = row
    text = base64.b64encode(table[:size].tobytes()).decode()
    return {"table": text, "turns": turns, "evicted": evicted}

  def _index(self, table: np.ndarray, turns: int, evicted: int) -> None:
    def at(place: Place) -> list[int]:
      found = np.flatnonzero(table["place"] == place)
      return found[np.argsort(table["turn"][found])].tolist()

    self._table, self._size, self._turns, self._evicted = table, len(table), turns, evicted
    self._before = {}
    self._cold, self._archive = collections.deque(at(Place.COLD)), at(Place.ARCHIVE)
    self._low, self._high = MinMaxHeap(), MinMaxHeap()
    for side, heap in ((Place.LOW, self._low), (Place.HIGH, self._high)):
      records = at(side)
      columns = (table[name][records].tolist() for name in ("score", "turn"))
      for score, turn, record in zip(*columns, records, strict=True):
        heap.push(_entry(side, score, turn, record))
    self._children: dict[int, list[int]] = collections.defaultdict(list)
    for child in np.flatnonzero(table["parent"] != NO_ID).tolist():
      self._children[int(table["parent"][child])].append(child)

  def _insert(self, record: int, score: float) -> None:
    """In a full pool a scored record displaces the hardest, and an unscored one the easiest."""
    if self.room <= 0:
      self._evicted += 1
      if not (self._low or self._high):
        self._move(record, Place.EVICTED, score)
        return
      low, high = self._low or self._high, self._high or self._low
      *_, victim = high.pop_greatest() if math.isnan(score) else low.pop_least()
      self._move(victim, Place.EVICTED, self.score(victim))
    self._file(record, score)
    self._rebalance()

  def _file(self, record: int, score: float) -> None:
    if math.isnan(score):
      self._move(record, Place.COLD, score)
      self._cold.append(record)
    else:
      above = self._high and score > self._high.least()[0]
      self._push(Place.HIGH if above else Place.LOW, record, score)

  def _rebalance(self) -> None:
    target = round(self._low_fraction * (len(self._low) + len(self._high)))
    while len(self._low) > target:
      score, _, record = self._low.pop_greatest()
      self._push(Place.HIGH, record, score)
    while len(self._low) < target:
      score, _, record = self._high.pop_least()
      self._push(Place.LOW, record, score)

  def _push(self, side: Place, record: int, score: float) -> None:
    heap = self._low if side == Place.LOW else self._high
    heap.push(_entry(side, score, self._move(record, side, score), record))

  def _move(self, record: int, place: Place, score: float) -> int:
    """The only change to a record. Returns its turn."""
    *_, parent, difficulty = row = self._table[record].item()
    self._before.setdefault(record, row)
    self._turns += 1
    self._table[record] = (int(place), self._turns, score, parent, difficulty)
    return self._turns


def _entry(side: Place, score: float, turn: int, record: int) -> tuple[float, int, int]:
  """Of equal scores the earlier lies nearer the boundary, on both sides."""
  return score, -turn if side == Place.LOW else turn, record
