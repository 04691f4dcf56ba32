"""Reads CSV and TSV as spreadsheets and scripts write them. Every cell stays text."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from absl import logging

from rl_lm.data import rows
from rl_lm.data.rows import Recognise, Row
from rl_lm.data.streams import read_lines, read_text
from rl_lm.errors import UserError

_SEPARATORS = ",;\t|"
_RECORDS_SEARCHED = 30
_TOTALS = re.compile(r"\s*(?:grand )?totals?:?[\s\d.,+-]*", re.IGNORECASE)


def read_table(
  source: str, recognise: Recognise, usual_separator: str = ",", columns: Sequence[str] = ()
) -> Iterator[Row]:
  """Yields the rows below the header, which also shows what the separator is.

  With `columns`, these are the names, and the file needs no header.
  """
  if columns:
    first_line, dialect = _find_first_row(source, len(columns), usual_separator)
  else:
    first_line, dialect = _find_header(source, recognise, usual_separator)
  if dialect["delimiter"] == "\t" and not _is_well_quoted(source, first_line, dialect):
    # Spreadsheets quote TSV cells as in CSV, but to many other writers a quote is just text.
    dialect["quoting"] = csv.QUOTE_NONE
  records = _records(source, first_line, dialect)
  line, cells = (first_line, list(columns)) if columns else next(records, (0, []))
  header = _names(cells)
  for name, count in collections.Counter(header).items():
    if name and count > 1:
      raise UserError(
        f"{source}:{line}: {count} columns are named {name!r}. Rename them. If the file has no "
        "header, set data.columns."
      )
  for line, cells in records:
    if len(cells) != len(header):
      if len(cells) == 1 and cells[0].strip() == "```":  # Copied with its Markdown fence.
        continue
      raise UserError(
        f"{source}:{line}: {'data.columns' if columns else 'the header'} has {len(header)} cells, "
        f"but this row has {len(cells)}. Give it one cell per column, and put double quotes round "
        "a cell that holds the separator."
      )
    # Joining files with `cat` repeats the header.
    if header[0] not in cells[0] or _names(cells) != header:
      fields = dict(zip(header, cells, strict=True))
      yield Row(line, fields, "", dialect["delimiter"] == ";")
  if len(cells) > 1 and _TOTALS.fullmatch(" ".join(cells)):
    raise UserError(f"{source}:{line}: the last row holds totals, not an example. Remove it.")


def _names(cells: list[str]) -> list[str]:
  return [cell.lstrip("\ufeff").strip() for cell in cells]


def _find_header(source: str, recognise: Recognise, usual: str) -> tuple[int, dict[str, Any]]:
  """Returns the line and dialect of the first record that names the most wanted columns."""
  start = next(read_text(source, warn=False), "")[: csv.field_size_limit()]
  best: tuple[Any, ...] = ()
  header_line, dialect = 1, {"delimiter": usual, "skipinitialspace": False}
  for separator in _SEPARATORS:
    reader, line = csv.reader(io.StringIO(start), delimiter=separator), 1
    for cells in itertools.islice(reader, _RECORDS_SEARCHED):
      names = [name.strip('"') for name in _names(cells) if name]
      known = recognise(names)
      rank = (known, not known and len(names) > 1, -line, len(names), separator == usual)
      if names and rank > best:
        spaced = len(cells) > 1 and cells[1].startswith(" ")
        best, header_line = rank, line
        dialect = {"delimiter": separator, "skipinitialspace": spaced}
      line = reader.line_num + 1
  if title := " ".join(start.split("\n")[: header_line - 1]).strip(f" {_SEPARATORS}"):
    logging.warning("%s: the header is on line %d. Skipped %.80r.", source, header_line, title)
  return header_line, dialect


def _find_first_row(source: str, count: int, usual: str) -> tuple[int, dict[str, Any]]:
  """Returns the line of the first row, and the dialect in which it has `count` cells."""
  for line, whole in enumerate(read_lines(source, warn=False), 1):
    if not (text := whole[: csv.field_size_limit()].strip(" \n")):
      continue
    is_comment = text.startswith("|")  # In the C4.5 files of the UCI repository.
    for separator in "|" if is_comment else f"{usual}{_SEPARATORS} ":
      if len(next(csv.reader([text], delimiter=separator, skipinitialspace=True))) == count:
        spaced = separator == " " or f"{separator} " in text
        return line, {"delimiter": separator, "skipinitialspace": spaced}
    if not is_comment:
      break
  return line, {"delimiter": usual, "skipinitialspace": False}


def _is_well_quoted(source: str, first_line: int, dialect: dict[str, Any]) -> bool:
  try:
    collections.deque(_records(source, first_line, dialect, warn=False), maxlen=0)
  except UserError:
    return False
  return True


def _records(
  source: str, first_line: int, dialect: dict[str, Any], warn: bool = True
) -> Iterator[tuple[int, list[str]]]:
  """Yields the first line and the cells of each record that is not blank."""
  line, size = first_line, 0

  def lines() -> Iterator[str]:
    nonlocal size
    for text in itertools.islice(read_lines(source, warn), first_line - 1, None):
      if (size := size + len(text)) > rows.MAX_ROW_SIZE:
        raise rows.too_large(f"{source}:{line}", "Shorten it, or close its open quote.")
      yield text.strip() if dialect["delimiter"] == " " else text

  reader = csv.reader(lines(), strict=True, **dialect)
  while True:
    old_limit = csv.field_size_limit(rows.MAX_ROW_SIZE)  # It is global, so not held over a yield.
    try:
      cells = next(reader, None)
    except csv.Error as error:
      raise UserError(
        f"{source}:{line}: the row that starts here is badly quoted ({error}). "
        'Close each quoted cell, and write a quote inside one as "".'
      ) from None
    finally:
      csv.field_size_limit(old_limit)
    if cells is None:
      return
    if "".join(cells).strip():
      yield line, cells
    line, size = first_line + reader.line_num, 0
