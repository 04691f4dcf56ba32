"""The table through which sampling, scoring and training pass experience to each other.

After the TransferQueue of Han et al., "AsyncFlow", arXiv 2507.01663. See docs/asyncflow.md.
"""

import collections
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from typing import Any


@dataclasses.dataclass(eq=False)
class Rows:
  """One group's rows. A column holds a value for each, and is ready once it is written."""

  batch: int
  columns: dict[str, Sequence[Any]]
  consumed_by: set[str] = dataclasses.field(default_factory=set)


class ExperienceQueue:
  """Hands each group of a batch to each task once, whole, when the columns it needs are ready."""

  def __init__(self) -> None:
    self._changed = threading.Condition()
    self._groups: dict[int, list[Rows]] = collections.defaultdict(list)
    self._ended: set[int] = set()
    self._errors: dict[int, BaseException] = {}

  def add(self, batch: int, **columns: Sequence[Any]) -> Rows:
    """Adds a group to a batch, with the columns that it has so far."""
    with self._changed:
      self._groups[batch].append(rows := Rows(batch, {}))
      self.write(rows, **columns)
    return rows

  def write(self, rows: Rows, **columns: Sequence[Any]) -> None:
    """Adds columns to a group."""
    with self._changed:
      if len({len(column) for column in (*rows.columns.values(), *columns.values())}) > 1:
        raise ValueError(f"The columns {', '.join(columns)} need a value for each row.")
      rows.columns |= columns
      self._changed.notify_all()

  def read(self, rows: Rows, column: str) -> Sequence[Any]:
    """Waits for a group's column, and consumes nothing."""
    with self._changed:
      while column not in rows.columns:
        if rows.batch in self._errors:
          raise self._errors[rows.batch]
        self._changed.wait()
      return rows.columns[column]

  def consume(self, task: str, columns: Sequence[str], batch: int) -> Iterator[Rows]:
    """Yields the batch's groups as they become ready for `task`, until the batch has ended."""
    while rows := self._next(task, set(columns), batch):
      yield rows

  def end(self, batch: int) -> None:
    """Says that nothing more will be written. A collector may drop groups, so no count could."""
    with self._changed:
      self._ended.add(batch)
      self._changed.notify_all()

  def fail(self, batch: int, error: BaseException) -> None:
    """Has everyone who waits on the batch raise `error`, now or later. The first error stays."""
    with self._changed:
      self._errors.setdefault(batch, error)
      self._changed.notify_all()

  def clear(self, batch: int) -> None:
    """Frees a batch that every task has done with."""
    with self._changed:
      self._groups.pop(batch, None)
      self._ended.discard(batch)

  def _next(self, task: str, columns: set[str], batch: int) -> Rows | None:
    with self._changed:
      while True:
        if batch in self._errors:
          raise self._errors[batch]
        for rows in self._groups[batch]:
          if task not in rows.consumed_by and columns <= rows.columns.keys():
            rows.consumed_by.add(task)
            return rows
        if batch in self._ended:
          return None
        self._changed.wait()
