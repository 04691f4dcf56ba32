"""Reads the images, videos and sounds that a row names or holds."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from rl_lm.data.columns import get, is_blank
from rl_lm.data.rows import Row
from rl_lm.errors import UserError, suggest
from rl_lm.media import files
from rl_lm.media.marks import KINDS
from rl_lm.types import Medium


def media_fields(config: ConfigDict) -> dict[str, str]:
  """Returns the column of each kind of media that the config names one for."""
  return {kind: name for kind in KINDS if (name := config.data[f"{kind}_field"])}


def check_columns(source: str, rows: Sequence[Row], columns: Mapping[str, str]) -> None:
  """Warns of each column, given by kind, that the first rows lack. To lack all is an error."""
  faults = [
    f"{source} has no column {name!r}, which data.{kind}_field names. "
    f"{suggest(name, rows[0].fields)}"
    for kind, name in columns.items()
    if all(get(row.fields, name) is None for row in rows)
  ]
  if faults and len(faults) == len(columns):
    raise UserError(faults[0])
  for fault in faults:
    logging.warning("%s", fault)


def with_marks(row: Row, kinds: Collection[str]) -> Row:
  """Makes each message's part such as `{"type": "image"}` into the text `<image>`."""

  def marked(message: Any) -> Any:
    if not isinstance(parts := get(message, "content"), list):
      return message
    parts = [{"text": f"<{p['type']}>"} if get(p, "type") in [*kinds] else p for p in parts]
    return {**message, "content": parts}

  chats = {name: [*map(marked, x)] for name, x in row.fields.items() if isinstance(x, list)}
  return row._replace(fields=row.fields | chats)


def media_key(fields: Mapping[str, Any], columns: Mapping[str, str]) -> str:
  """Returns a text that rows about the same media share, or none if the row has no media."""
  cells = (get(fields, name) for name in columns.values())
  return "".join(repr(cell) for cell in cells if not (is_blank(cell) or cell == []))


def read_media(
  fields: Mapping[str, Any], columns: Mapping[str, str], folder: str, where: str
) -> tuple[Medium, ...]:
  """Returns a row's media.

  Args:
    fields: Its columns.
    columns: For each kind, the one that holds a path, `{"bytes": ...}` or a list of those.
    folder: Where relative paths start.
    where: The row's id, which is the name of a medium that it holds whole.
  """
  return tuple(
    medium
    for kind, name in columns.items()
    for medium in _media(kind, get(fields, name), folder, f"in {name!r} of {where}")
  )


def _media(kind: str, value: Any, folder: str, name: str) -> Iterator[Medium]:
  match value:
    case _ if is_blank(value):
      pass
    case bytes(content) | {"bytes": bytes(content)} if content:
      yield files.from_bytes(kind, name, content)
    case str(path) | {"path": str(path)}:
      yield files.from_file(kind, os.path.abspath(os.path.join(folder, os.path.expanduser(path))))
    case [*items]:
      for item in items:
        yield from _media(kind, item, folder, name)
    case _:
      raise UserError(f"The {kind} {name} is {value!r:.60}. Give a file's path, or its bytes.")
