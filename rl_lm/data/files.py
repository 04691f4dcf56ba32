"""Reads the rows of a JSON, JSON Lines, CSV, TSV or Parquet file, each with its place."""

import codecs
import collections
import csv
import gzip
import io
import json
import pathlib
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rl_lm.errors import UserError, suggest

_SPACE = re.compile(r"[ \t\r\n]*")
_LONGEST_CELL = 2**31 - 1


class Row(NamedTuple):
  """A row as it was read.

  Attributes:
    place: The line on which it starts, or its number in a format without lines. Counts from 1.
      JSON rows that share a line are told apart as `line:column`.
    fields: Its columns, as plain Python values.
    json_text: Its source if that is JSON, which still shows how its numbers were typed.
  """

  place: int | str
  fields: dict[str, Any]
  json_text: str = ""


def read_file(source: str) -> list[Row]:
  """Returns a file's rows. The extension names the format, and may be followed by `.gz`."""
  path = pathlib.Path(source).expanduser()
  if path.is_dir():
    raise UserError(f"{source!r} is a folder. Name one file in it.")
  if not path.exists():
    raise UserError(f"{source}: no such file. {_missing_file_hint(path)}")
  extension = pathlib.Path(path.name.lower().removesuffix(".gz")).suffix
  if extension not in _READERS:
    raise UserError(
      f"{source}: cannot tell the format from the name. End it in one of {', '.join(_READERS)}."
    )
  try:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
      data = gzip.decompress(data)
  except (gzip.BadGzipFile, EOFError, zlib.error) as error:
    raise UserError(f"{source}: the gzip data is damaged ({error}). Fetch it again.") from None
  except OSError as error:
    raise UserError(
      f"{source}: cannot be read ({error.strerror}). Check its permissions."
    ) from None
  return list(_READERS[extension](source, data))


def _missing_file_hint(path: pathlib.Path) -> str:
  neighbours = [file.name for file in path.parent.glob("*") if _READERS.keys() & set(file.suffixes)]
  if 0 < len(neighbours) <= 20:
    return suggest(path.name, neighbours)
  return f"Check the path (the current folder is {pathlib.Path.cwd()})."


def _decode(source: str, data: bytes) -> str:
  utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
  encoding = "utf-16" if utf16 else "utf-8"
  try:
    return data.decode(encoding).removeprefix("\ufeff")
  except UnicodeDecodeError as error:
    line = data[: error.start].decode(encoding).count("\n") + 1
    raise UserError(
      f"{source}:{line}: this is not {encoding.upper()} text. Save the file as UTF-8."
    ) from None


def _json_rows(source: str, data: bytes) -> Iterator[Row]:
  """Reads an array of objects, or objects one after another, whatever the extension says."""
  text = _decode(source, data)
  decoder = json.JSONDecoder()

  def skip_space(position: int) -> int:
    return _SPACE.match(text, position).end()  # type: ignore[union-attr]

  def refuse(position: int, reason: str) -> UserError:
    line = text.count("\n", 0, position) + 1
    return UserError(
      f"{source}:{line}: {reason}. Write one JSON object per line, or one array of objects."
    )

  start = skip_space(0)
  in_array = text.startswith("[", start)
  if in_array:
    start = skip_space(start + 1)
  line, line_start, previous = 1, 0, None
  while start < len(text) and not (in_array and text[start] == "]"):
    try:
      fields, end = decoder.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
      raise refuse(start, f"the row that starts here is not valid JSON ({error})") from None
    if not isinstance(fields, dict):
      raise refuse(start, f"expected an object, but found {text[start:end][:40]}")

    if newlines := text.count("\n", previous or 0, start):
      line, line_start = line + newlines, text.rfind("\n", 0, start) + 1
    first_on_line = newlines or previous is None
    yield Row(
      line if first_on_line else f"{line}:{start - line_start + 1}", fields, text[start:end]
    )

    previous, start = start, skip_space(end)
    if in_array and text.startswith(",", start):
      start = skip_space(start + 1)
    elif in_array and start < len(text) and text[start] != "]":
      raise refuse(end, "a comma is missing after the row that ends here")

  if in_array and start == len(text):
    raise refuse(len(text.rstrip()), "the file ends before its array does")
  if in_array and (rest := skip_space(start + 1)) < len(text):
    raise refuse(rest, "there is more text after the array")


def _csv_rows(source: str, data: bytes) -> Iterator[Row]:
  return _name_cells(source, _split_cells(source, _decode(source, data)))


def _tsv_rows(source: str, data: bytes) -> Iterator[Row]:
  text = _decode(source, data)
  try:
    records = _split_cells(source, text, delimiter="\t")
  except UserError:
    # Spreadsheets quote TSV cells as in CSV, but to many other writers a quote is just text.
    records = _split_cells(source, text, delimiter="\t", quoting=csv.QUOTE_NONE)
  return _name_cells(source, records)


def _split_cells(source: str, text: str, **dialect: Any) -> list[tuple[int, list[str]]]:
  """Returns the first line and the cells of each record that is not blank."""
  reader = csv.reader(io.StringIO(text, newline=None), strict=True, **dialect)
  records, line = [], 1
  old_limit = csv.field_size_limit(_LONGEST_CELL)
  try:
    for cells in reader:
      if any(cell.strip() for cell in cells):
        records.append((line, cells))
      line = reader.line_num + 1
  except csv.Error as error:
    raise UserError(
      f"{source}:{line}: the row that starts here is badly quoted ({error}). "
      'Close each quoted cell, and write a quote inside one as "".'
    ) from None
  finally:
    csv.field_size_limit(old_limit)
  return records


def _name_cells(source: str, records: list[tuple[int, list[str]]]) -> Iterator[Row]:
  if not records:
    return
  (header_line, header), *body = records
  for name, count in collections.Counter(header).items():
    if name and count > 1:
      raise UserError(f"{source}:{header_line}: {count} columns are named {name!r}. Rename them.")
  for line, cells in body:
    if len(cells) != len(header):
      raise UserError(
        f"{source}:{line}: the header has {len(header)} cells, but this row has {len(cells)}. "
        "Give it one cell per column, and put double quotes round a cell that holds the separator."
      )
    yield Row(line, dict(zip(header, cells, strict=True)))


def _parquet_rows(source: str, data: bytes) -> Iterator[Row]:
  import pyarrow
  import pyarrow.parquet

  try:
    rows = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read().to_pylist()
  except (pyarrow.ArrowException, OSError) as error:
    raise UserError(
      f"{source}: this is not a whole Parquet file ({error}). Fetch or write it again."
    ) from None
  return (Row(number, fields) for number, fields in enumerate(rows, start=1))


_READERS: dict[str, Callable[[str, bytes], Iterator[Row]]] = {
  ".jsonl": _json_rows,
  ".ndjson": _json_rows,
  ".json": _json_rows,
  ".csv": _csv_rows,
  ".tsv": _tsv_rows,
  ".parquet": _parquet_rows,
}
