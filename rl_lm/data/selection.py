"""Which rows of a data set are used: those of a split, through a row function and a filter."""

import collections
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from absl import logging

from rl_lm.data.columns import get
from rl_lm.data.filters import Condition, equal
from rl_lm.data.media import media_key
from rl_lm.data.pairs import opening_of
from rl_lm.data.row_functions import RowFunction
from rl_lm.data.rows import OddRow, Row
from rl_lm.data.splits import split_of, split_of_row
from rl_lm.errors import UserError

_VALUES_SHOWN = 8


def in_splits(
  source: str,
  rows: Iterable[Row],
  splits: Collection[str],
  prompt_field: str = "",
  function: RowFunction | None = None,
  media_fields: Mapping[str, str] | None = None,
) -> Iterator[Row]:
  """Yields the rows that belong to one of `splits`. Pairs of responses go by their prompt.

  If the row function has a method `split_key`, rows go by the text that it gives. Before either,
  rows with media go by those.
  """
  total = kept = 0
  key_of = getattr(function, "split_key", lambda fields: opening_of(fields, prompt_field))
  for row in rows:
    total += 1
    key = media_key(row.fields, media_fields or {}) or key_of(row.fields)
    if (split_of(key) if key else split_of_row(row.fields)) in splits:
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
  odd: dict[str, list[int | str]] = collections.defaultdict(list)
  if hasattr(function, "look_ahead") and (rows := list(rows)):
    function.look_ahead([row.fields for row in rows])
  for row in rows:
    total += 1
    if total == 1 and hasattr(function, "declare_nominal"):
      function.declare_nominal(row.nominal)
    try:
      fields = function(row.fields)
    except OddRow as reason:
      odd[str(reason)].append(row.place)
      fields = None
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
  reasons = "".join(
    f"\n  {len(places)} with {reason}, such as {source}:{places[0]}"
    for reason, places in odd.items()
  )
  if odd and len(dropped) == total:
    raise UserError(f"{source}: data.row_function can use none of its {total} rows:{reasons}")
  if dropped and len(dropped) == total:
    raise UserError(
      f"{source}: data.row_function returned None for all {total} rows. Your own must return the "
      "row to keep it, and multiple_choice needs a key that names one option."
    )
  if dropped:
    logging.warning(
      "data.row_function dropped %d of %d rows, starting with %s:%s.%s",
      *(len(dropped), total, source, dropped[0], reasons),
    )


def passing(source: str, rows: Iterable[Row], conditions: Sequence[Condition]) -> Iterator[Row]:
  """Yields the rows that meet every condition, and warns of a listed value that no row has."""
  total = kept = 0
  unmet = [(c.column, value) for c in conditions for value in c.listed]
  seen: dict[str, dict[str, None]] = {c.column: {} for c in conditions}
  for row in rows:
    total += 1
    unmet = [(name, value) for name, value in unmet if not equal(get(row.fields, name), value)]
    for name, values in seen.items():
      if len(values) < _VALUES_SHOWN:
        values[f"{get(row.fields, name)!r:.40}"] = None
    if all(condition(row.fields) for condition in conditions):
      kept += 1
      yield row
  held = {name: f"{name!r} has values such as {', '.join(seen[name])}." for name in seen}
  if not kept:
    raise UserError(
      f"{source}: none of its {total} rows passes data.filter. Loosen it. {' '.join(held.values())}"
    )
  for name, value in unmet:
    logging.warning(
      "%s: data.filter lists %r, which no row has. %s Put | between several.",
      *(source, value, held[name]),
    )
