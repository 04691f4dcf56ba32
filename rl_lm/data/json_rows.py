"""Reads JSON Lines, a JSON array, or one object that holds all the rows."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rl_lm.data import rows
from rl_lm.data.rows import Recognise, Row
from rl_lm.data.streams import read_text
from rl_lm.errors import UserError

# Joining files with `cat` leaves their byte-order marks between rows.
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")
_MOST_BRACKETS = 500_000
_DECODER = json.JSONDecoder()
_FORM = "Write one JSON object per line, or one array of objects."


def read_json(source: str, recognise: Recognise) -> Iterator[Row]:
  """Yields the rows of any of these layouts, whatever the extension says."""
  scanner = _Scanner(source)
  if scanner.peek() == "[":
    yield from _array(scanner)
  elif scanner.peek():
    first = scanner.row()
    yield from [first] if scanner.peek() else _unwrap(source, first, recognise)
    while scanner.peek():
      if not scanner.take(","):  # Lines copied out of an array keep their commas.
        yield scanner.row()


def _array(scanner: "_Scanner") -> Iterator[Row]:
  scanner.take("[")
  while not scanner.take("]"):
    if not scanner.peek():
      raise scanner.refuse("the file ends before its array does", scanner.last_line)
    yield scanner.row()
    if not scanner.take(",") and scanner.peek() not in ("]", ""):
      raise scanner.refuse("a comma is missing after the row that starts here", scanner.last_line)
  if scanner.peek():
    raise scanner.refuse("there is more text after the array")


class _Scanner:
  """Holds only as much of the text as the row in hand needs."""

  def __init__(self, source: str) -> None:
    self._source, self._chunks = source, read_text(source)
    self._text, self._position = "", 0
    self._line, self._line_start = 1, 0
    self.last_line = 0  # Where the latest row starts.

  def peek(self) -> str:
    """Skips white space, and returns the next character, or nothing at the end."""
    while not (found := _NOT_SPACE.search(self._text, self._position)):
      self._advance(len(self._text))
      if not self._read_more():
        return ""
    self._advance(found.start())
    return found[0]

  def take(self, character: str) -> bool:
    """Passes this character if it comes next."""
    found = self.peek() == character
    self._position += found
    return found

  def row(self) -> Row:
    """Reads the object that `peek` has found."""
    if self._text[self._position] != "{":
      found = self._text[self._position : self._position + 40].partition("\n")[0]
      raise self.refuse(f"expected an object, but found {found!r}")
    fields, end = self._decode()
    text, place = self._text[self._position : end], self._line
    if self._check_size(text) > rows.MAX_DEPTH and rows.is_too_deep(fields):
      raise rows.too_deep(f"{self._source}:{place}")
    column, shares_line = self._position - self._line_start + 1, place == self.last_line
    self.last_line = place
    self._advance(end)
    return Row(f"{place}:{column}" if shares_line else place, fields, text)

  def refuse(self, reason: str, line: int = 0) -> UserError:
    """Returns the error for a fault on `line`, or else here."""
    return UserError(f"{self._source}:{line or self._line}: {reason}. {_FORM}")

  def _decode(self) -> tuple[dict[str, Any], int]:
    while True:
      try:
        return _DECODER.raw_decode(self._text, self._position)
      except RecursionError:
        raise rows.too_deep(f"{self._source}:{self._line}") from None
      except json.JSONDecodeError as error:
        line = self._line + self._text.count("\n", self._position, error.pos)
        cause = f"{error.msg.removesuffix(' at')} at {self._text[error.pos :][:20]!r}, line {line}"
        if error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16:
          self._check_size(self._text[self._position :])
          if self._read_more():
            continue
      except ValueError as error:  # An integer of thousands of digits.
        cause = str(error).partition(";")[0]
      raise self.refuse(f"the row that starts here is not valid JSON ({cause})")

  def _check_size(self, text: str) -> int:
    """Returns how many brackets a row opens. Each may cost twenty times its size in memory."""
    if len(text) > rows.MAX_ROW_SIZE:
      raise rows.too_large(f"{self._source}:{self._line}", f"Shorten it. {_FORM}")
    if (brackets := text.count("{") + text.count("[")) > _MOST_BRACKETS:
      raise self.refuse(f"this row is over the limit of {_MOST_BRACKETS:,} lists and objects")
    return brackets

  def _advance(self, position: int) -> None:
    if newlines := self._text.count("\n", self._position, position):
      self._line += newlines
      self._line_start = self._text.rfind("\n", 0, position) + 1
    self._position = position

  def _read_more(self) -> bool:
    """Doubles the unread text, so that a long row is parsed only a few times over."""
    rest, more = self._text[self._position :], ""
    for chunk in self._chunks:
      more += chunk
      if len(more) >= min(len(rest), rows.MAX_ROW_SIZE - len(rest)):
        break
    self._text, self._line_start, self._position = rest + more, self._line_start - self._position, 0
    return bool(more)


def _unwrap(source: str, only: Row, recognise: Recognise) -> list[Row]:
  """Returns the rows in a file's only object, or that object if it is a row itself."""
  inner = _inner_rows(source, only.fields, recognise)
  if inner is None:
    return [only]
  typed = _inner_rows(source, json.loads(only.json_text, parse_float=str), recognise) or {}
  return [Row(place, fields, json.dumps(typed[place])) for place, fields in inner.items()]


def _inner_rows(source: str, outer: dict[str, Any], recognise: Recognise) -> dict[Any, Any] | None:
  if recognise(outer):
    return _transposed(outer)
  lists = {key: value for key, value in outer.items() if _all_objects(value)}
  holders = [key for key, value in lists.items() if recognise(value[0])] or list(lists)[:1]
  if len(holders) > 1:
    raise UserError(
      f"{source}: both {holders[0]!r} and {holders[1]!r} hold rows. Give each a file of its own."
    )
  if holders:
    return dict(enumerate(lists[holders[0]], start=1))
  return outer if _all_objects(list(outer.values())) else None


def _transposed(outer: dict[str, Any]) -> dict[Any, Any] | None:
  """Reads a list for each column, or pandas' object for each column with row numbers as keys."""
  columns = []
  for value in outer.values():
    if isinstance(value, list) and not _all_objects(value):  # Objects are the messages of one chat.
      value = {str(number): item for number, item in enumerate(value, start=1)}
    if not (isinstance(value, dict) and all(map(str.isdigit, value))):
      return None
    columns.append(value)
  if any(column.keys() != columns[0].keys() for column in columns):
    return None
  return {key: dict(zip(outer, (c[key] for c in columns), strict=True)) for key in columns[0]}


def _all_objects(value: Any) -> bool:
  return isinstance(value, list) and bool(value) and all(isinstance(x, dict) for x in value)
