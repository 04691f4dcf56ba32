"""Which rows of a data set are used: those of a split, through a row function and a filter."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from absl import logging

from rl_lm.data.filters import Condition
from rl_lm.data.row_functions import RowFunction
from rl_lm.data.rows import Row
from rl_lm.data.splits import split_of_row
from rl_lm.errors import UserError


def in_splits(source: str, rows: Iterable[Row], splits: Collection[str]) -> Iterator[Row]:
  """Yields the rows that belong to one of `splits`."""
  total = kept = 0
  for row in rows:
    total += 1
    if split_of_row(row.fields) in splits:
      kept += 1
      yield row
  if total and not kept:
    raise UserError(
      f"{source}: none of its {total} rows falls in @{' or @'.join(splits)}. Give a larger file, "
      "or a file for each split."
    )


def changed(source: str, rows: Iterable[Row], function: RowFunction) -> Iterator[Row]:
  """Yields what the function makes of each row, and counts those that it drops."""
  total, dropped = 0, []
  for row in rows:
    total += 1
    try:
      fields = function(row.fields)
    except Exception as error:
      cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
      raise UserError(f"{source}:{row.place}: data.row_function failed: {cause}") from error
    if fields is None:
      dropped.append(row.place)
    elif isinstance(fields, Mapping) and all(isinstance(name, str) for name in fields):
      yield row._replace(fields=dict(fields), json_text="")
    else:
      raise UserError(
        f"{source}:{row.place}: data.row_function returned {fields!r:.60}. Return a dict of "
        "columns, or None to drop the row."
      )
  if dropped and len(dropped) == total:
    raise UserError(
      f"{source}: data.row_function returned None for all {total} rows. Return the row to keep it."
    )
  if dropped:
    logging.warning(
      "data.row_function dropped %d of %d rows, starting with %s:%s.",
      *(len(dropped), total, source, dropped[0]),
    )


def passing(source: str, rows: Iterable[Row], conditions: Sequence[Condition]) -> Iterator[Row]:
  """Yields the rows that meet every condition."""
  total = kept = 0
  for row in rows:
    total += 1
    if all(condition(row.fields) for condition in conditions):
      kept += 1
      yield row
  if not kept:
    raise UserError(f"{source}: none of its {total} rows passes data.filter. Loosen it.")
