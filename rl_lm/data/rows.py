"""What every reader yields, and the limits that all of them keep."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from rl_lm.errors import UserError

# A million tokens of text are about a quarter of this.
MAX_ROW_SIZE = 2**24
MAX_DEPTH = 64

# How many of the wanted columns are among these names. It tells a header from a title.
Recognise: TypeAlias = Callable[[Iterable[str]], int]


class Row(NamedTuple):
  """A row as it was read.

  Attributes:
    place: The line on which it starts, or its number or key in a format without lines. Counts
      from 1. JSON rows that share a line are told apart as `line:column`.
    fields: Its columns, as plain Python values.
    json_text: Its source if that is JSON, which still shows how its numbers were typed.
    decimal_commas: Whether it has semicolons, as spreadsheets use where a half is written 0,5.
    nominal: The values that its file declares for a column, by name, as ARFF does.
  """

  place: int | str
  fields: dict[str, Any]
  json_text: str = ""
  decimal_commas: bool = False
  nominal: Mapping[str, Collection[str]] = {}


class OddRow(Exception):
  """A row function raises this to drop a row. Its text completes "Rows with ...", in a warning."""


def too_large(where: str, fix: str = "Shorten or remove it.") -> UserError:
  """Returns the refusal of a row over `MAX_ROW_SIZE`."""
  return UserError(f"{where}: this row is over the limit of {MAX_ROW_SIZE >> 20} MiB. {fix}")


def too_deep(where: str) -> UserError:
  """Returns the refusal of a row over `MAX_DEPTH`."""
  return UserError(f"{where}: this row is nested over {MAX_DEPTH} levels deep. Flatten it.")


def is_too_deep(fields: dict[str, Any]) -> bool:
  """Whether lists and objects are nested over `MAX_DEPTH` levels, counting the row itself."""
  level: list[Any] = [fields]
  for _ in range(MAX_DEPTH):
    children = (item.values() if isinstance(item, dict) else item for item in level)
    level = [x for items in children for x in items if isinstance(x, dict | list | tuple)]
    if not level:
      return False
  return True
