"""Turns the rows of a data set into examples."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from absl import logging

from rl_lm.data import selection, tfds
from rl_lm.data.columns import Wanted, filter_column
from rl_lm.data.files import find_files, read_file
from rl_lm.data.filters import Condition, parse_filter
from rl_lm.data.media import check_columns, read_media, with_marks
from rl_lm.data.pairs import has_pair_columns, preference_pair
from rl_lm.data.row_functions import RowFunction
from rl_lm.data.rows import Row
from rl_lm.data.splits import SPLITS
from rl_lm.data.store import Examples
from rl_lm.data.values import read_answer, read_prompt
from rl_lm.errors import UserError
from rl_lm.media.marks import check_marks
from rl_lm.types import Example, Medium

_ROWS_THAT_SHOW_COLUMNS = 1000
# Published sets have a few broken rows. More than this suggests the wrong column or a damaged file.
_MOST_DROPPED = 0.05


def read_examples(
  source: str | os.PathLike[str],
  *,
  prompt_field: str = "",
  answer_field: str = "",
  require_answer: bool = True,
  is_readable: Callable[[str], bool] = bool,
  row_function: RowFunction | None = None,
  row_filter: str = "",
  columns: Sequence[str] = (),
  rows: Iterable[Row] | None = None,
  media_fields: Mapping[str, str] | None = None,
) -> Examples:
  """Reads a whole data set, and raises a `UserError` with the file and line of a fault.

  Args:
    source: JSONL, JSON, CSV, TSV, ARFF or Parquet files, as paths or globs with commas between
      them, or `tfds:NAME/SPLIT`. `FILE@train`, `FILE@validation` and `FILE@test` are parts of one.
    prompt_field: The column of prompts, in which dots reach nested fields, or a template such as
      `{context} {question}`. Empty means the first usual name that the data has.
    answer_field: The column of answers, likewise.
    require_answer: Whether rows without an answer are dropped, with a warning, and a file with
      many of them refused. If not, their answer is None.
    is_readable: Tells whether a required answer is of use. One that is not counts as missing.
    row_function: Returns each row's new columns, or None to drop it. It runs first. If it has a
      method `recognise`, that finds a table's header in place of the prompt's name.
    row_filter: Conditions that a row must meet, such as `level>=4 and type!=Geometry`.
    columns: The names for CSV and TSV files that have no header.
    rows: The rows of `source`, if it takes a reader of its own.
    media_fields: The column of each kind of media that the rows have: `image`, `video`, `audio`.
  """
  source, wanted = os.fspath(source), Wanted(prompt_field, answer_field, require_answer)
  conditions = parse_filter(row_filter)
  tables = _tables(source, wanted, row_function, columns, media_fields or {})
  if rows is not None:
    tables = iter([(source, source, rows)])
  if row_function is preference_pair:  # It reads the prompt itself, to tell it from the responses.
    row_function = functools.partial(preference_pair, prompt_field=prompt_field)
    wanted = dataclasses.replace(wanted, prompt="prompt")
  how = wanted, is_readable, row_function, conditions, media_fields or {}
  return Examples(e for path, label, table in tables for e in _examples(path, label, table, *how))


def _tables(
  source: str,
  wanted: Wanted,
  function: RowFunction | None,
  columns: Sequence[str],
  media_fields: Mapping[str, str],
) -> Iterator[tuple[str, str, Iterable[Row]]]:
  """Yields each file's path, the name that its examples' ids start with, and its rows."""
  if source.startswith(tfds.PREFIX):
    yield source, source, tfds.read_tfds(source)
    return

  def recognise(names: Iterable[str]) -> int:
    names = list(names)
    return wanted.recognise(names) or int(has_pair_columns(names))

  for label, (path, splits) in find_files(source).items():
    rows: Iterable[Row] = read_file(
      path, getattr(function, "recognise", None) or recognise, columns
    )
    if splits != SPLITS:
      rows = selection.in_splits(path, rows, splits, wanted.prompt, function, media_fields)
    yield path, label, rows


def _examples(
  source: str,
  label: str,
  rows: Iterable[Row],
  wanted: Wanted,
  is_readable: Callable[[str], bool],
  row_function: RowFunction | None,
  conditions: Sequence[Condition],
  media_fields: Mapping[str, str],
) -> Iterator[Example]:
  rows = (with_marks(row, media_fields) for row in rows) if media_fields else rows
  rows = selection.changed(source, rows, row_function) if row_function else iter(rows)
  first = list(itertools.islice(rows, _ROWS_THAT_SHOW_COLUMNS))
  if not first:
    raise UserError(f"{source} has no rows. Give a data set with at least one.")
  prompt_name, answer_name = wanted.find(source, first)
  check_columns(source, first, media_fields)
  rows, folder = itertools.chain(first, rows), os.path.dirname(source)
  if conditions:
    conditions = [
      c._replace(column=filter_column(source, first, c.column, answer_name)) for c in conditions
    ]
    rows = selection.passing(source, rows, conditions)
  total, dropped, first_fault = 0, 0, ""
  for row in rows:
    total += 1
    media: Sequence[Medium] = ()
    try:
      prompt = read_prompt(row, prompt_name)
      if media_fields:
        media = read_media(row.fields, media_fields, folder, f"{label}:{row.place}")
        check_marks(prompt, media, media_fields)
      answer = read_answer(row, answer_name, wanted.require_answer) if answer_name else None
    except UserError as error:
      raise UserError(f"{source}:{row.place}: {error}") from None
    if not wanted.require_answer or (answer is not None and is_readable(answer)):
      yield Example(f"{label}:{row.place}", prompt, answer, row.fields, media)
    elif (dropped := dropped + 1) == 1:
      fault = "missing or empty" if answer is None else f"unreadable ({answer[-60:]!r})"
      first_fault = f"{source}:{row.place}: the answer {answer_name!r} is {fault}"
  if dropped == total or dropped > max(1, _MOST_DROPPED * total):
    raise UserError(
      f"{first_fault}. {dropped} of the {total} rows have no usable answer, too many to drop. "
      "Check data.answer_field, or mend or remove them."
    )
  if dropped:
    logging.warning(
      "Dropped %d of %d rows with no usable answer, starting with %s.", dropped, total, first_fault
    )
