"""Reads a catalogue of items, and the histories of who chose them, from a user's files."""

import ast
import collections
import datetime
import html
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from absl import logging

from rl_lm.data import files, selection
from rl_lm.data.columns import fold_name, is_blank, is_scalar
from rl_lm.data.rows import Row
from rl_lm.data.splits import SPLITS
from rl_lm.errors import UserError

# What the files may call their columns, in order of preference.
ITEM = ("item_id", "item", "parent_asin", "asin", "product_id", "movie_id", "movieid")
TITLE = ("title", "name", "item_title", "product_title")
DETAILS = ("brand", "category", "categories", "genres", "description", "text")
USER = ("user_id", "user", "userid", "reviewerid", "session_id")
HISTORY = ("history", "history_item_id", "history_item_ids", "items")
TIME = ("timestamp", "time", "unixreviewtime", "date")

_MARKUP = re.compile(
  r"(?is)<!--.*?(?:-->|$)|<(style|script)\b.*?(?:</\1>|$)|</?[a-z][a-z\d]*\b[^<>]*>"
)
_LIKE_A_TOKEN = re.compile(r"<(?=\S)|\[(?=/?\w+\])")


class Item(NamedTuple):
  """An item. Its texts are plain: one line, with no markup, and nothing that spells a token."""

  id: str
  title: str
  details: str = ""

  @property
  def text(self) -> str:
    """All that is known of it."""
    return f"{self.title}. {self.details}" if self.details else self.title


class History(NamedTuple):
  """Items that a user chose one after another, as places in the catalogue."""

  user: str
  items: tuple[int, ...]


class Catalog:
  """Items in the order of their files. Everything else refers to them by their place."""

  def __init__(self, items: Iterable[Item]) -> None:
    self.items = list(items)
    self._places = {item.id: place for place, item in enumerate(self.items)}

  def __len__(self) -> int:
    return len(self.items)

  def place(self, name: Any) -> int:
    """Returns the place of the item with this id."""
    if (place := self._places.get(_as_id(name))) is None:
      raise UserError(
        f"the item {name!r:.60} is not in the catalogue, whose ids are like {self.items[0].id!r}."
      )
    return place

  def places(self, names: Any) -> tuple[int, ...]:
    """Likewise for a list, or a text that has one: `[1, 2]`, `1 2`, `1,2` or `1|2`."""
    if is_blank(names):
      return ()
    if isinstance(names, str) and names.strip() not in self._places:
      listed = _literal(names)
      names = re.findall(r"[^\s,|\[\]'\"]+", names) if listed is None else listed
    return tuple(map(self.place, names if isinstance(names, list | tuple) else [names]))


def read_catalog(source: str) -> Catalog:
  """Reads rows with an id and a title, or one JSON object that has the items under their ids."""
  items, seen = [], dict[str, str]()
  for path, rows in _tables(source, TITLE):
    for row in rows:
      where, name = f"{path}:{row.place}", column(row.fields, (*ITEM, "id"))
      is_keyed = isinstance(row.place, str) and not re.fullmatch(r"\d+:\d+", row.place)
      if not is_scalar(name := row.place if name is None and is_keyed else name):
        raise UserError(f"{where}: the item has no id. Put it in one of {', '.join(ITEM)} or id.")
      if (name := _as_id(name)) in seen:
        raise UserError(f"{where}: the id {name!r} is also that of {seen[name]}. Change one.")
      seen[name] = where
      details = " ".join(filter(None, (plain(column(row.fields, [n])) for n in DETAILS)))
      if not (title := plain(column(row.fields, TITLE)) or details[:80].strip()):
        raise UserError(
          f"{where}: the item has no text. Put it in one of {', '.join(TITLE + DETAILS)}."
        )
      items.append(Item(name, title, details))
  if len(items) < 2:
    raise UserError(f"{source} has {len(items)} items, but a catalogue needs at least 2.")
  return Catalog(items)


def read_histories(source: str, catalog: Catalog, columns: Sequence[str] = ()) -> list[History]:
  """Reads `FILE,GLOB@SPLIT,...`, in which a split takes whole users.

  A row is a history, perhaps with the item that came next, or else one event of a log. Rows of one
  user that overlap are joined. `columns` stand in for a header.
  """
  found: dict[str, list[tuple[int, ...]]] = collections.defaultdict(list)
  for path, table in _tables(source, ITEM + HISTORY, columns):
    rows = list(table)
    places = [f"{path}:{row.place}" for row in rows]
    sequences = _sequences([row.fields for row in rows], catalog, places)
    nameless = (column(row.fields, USER) is None for row in rows)
    _warn_of_overlap(path, [items for _, items, _ in itertools.compress(sequences, nameless)])
    for user, items, length in sequences:
      if length == len(items):
        _join(found[user], items)
  histories = [History(user, run) for user, runs in found.items() for run in runs if run]
  if not any(len(history.items) > 1 for history in histories):
    raise UserError(f"{source}: no user has two items, so nothing shows what follows what.")
  return histories


def _warn_of_overlap(path: str, rows: Sequence[tuple[int, ...]]) -> None:
  """Rows with no user are split one by one, so a longer row would give a test row's target away."""
  continued = {row[end - 3 : end] for row in rows for end in range(3, len(row))}
  if 10 * (count := sum(row[-3:] in continued for row in rows)) > len(rows):
    logging.warning(
      "%s: %d of %d rows name no user, and end as a part of another row does. If those are one "
      "person's, test targets leak into training, and the figures will be far too good. Add a "
      "column user_id.",
      *(path, count, len(rows)),
    )


def row_histories(
  rows: Sequence[Mapping[str, Any]], catalog: Catalog, longest: int
) -> list[History]:
  """Returns for each row of a file the last `longest` items up to and with its own."""
  places = [f"row {number}" if len(rows) > 1 else "" for number in range(1, len(rows) + 1)]
  return [
    History(user, items[max(length - longest, 0) : length])
    for user, items, length in _sequences(rows, catalog, places)
  ]


def user_of(fields: Mapping[str, Any]) -> str:
  """Returns the row's user. A row that names none is a user of its own."""
  user = column(fields, USER)
  return _as_id(user) if user is not None else f"{column(fields, HISTORY)} {column(fields, ITEM)}"


def column(fields: Mapping[str, Any], names: Sequence[str]) -> Any:
  """Returns the first of these columns that is not blank, however it is capitalised, or None."""
  folded = {fold_name(name): value for name, value in fields.items()}
  return next((folded[name] for name in names if not is_blank(folded.get(name))), None)


def has_column(columns: Iterable[str], names: Sequence[str]) -> bool:
  """Whether any of these names is among the columns."""
  return any(fold_name(name) in names for name in columns)


def plain(value: Any) -> str:
  """Returns a text, or a list of them, as one line with no markup and no special token."""
  if isinstance(value, str) and (listed := _literal(value)) is not None:
    value = listed
  if isinstance(value, list | tuple):
    return " ".join(filter(None, map(plain, value)))
  text = "" if is_blank(value) else str(value).encode(errors="replace").decode()
  return without_tokens(" ".join(html.unescape(_MARKUP.sub(" ", text)).split()))


def without_tokens(text: str) -> str:
  """Puts a space into whatever might be a token of a chat template or of a semantic ID."""
  return _LIKE_A_TOKEN.sub(r"\g<0> ", text)


def _sequences(
  rows: Sequence[Mapping[str, Any]], catalog: Catalog, places: Sequence[str]
) -> list[tuple[str, tuple[int, ...], int]]:
  """Returns each row's user, a sequence of theirs, and how much of it has happened by that row."""
  is_log = not any(has_column(fields, HISTORY) for fields in rows)
  found, events = [], collections.defaultdict(list)
  for number, (fields, where) in enumerate(zip(rows, places, strict=True)):
    try:
      item = column(fields, ITEM)
      if is_log and (item is None or column(fields, USER) is None):
        raise UserError(
          f"a row needs a history ({', '.join(HISTORY)}), or else a user ({', '.join(USER)}) and "
          f"an item ({', '.join(ITEM)}). Its columns are {', '.join(fields)}."
        )
      items = catalog.places(column(fields, HISTORY)) + catalog.places([item] * (item is not None))
      found.append((user_of(fields), items, len(items)))
      if is_log:
        events[user_of(fields)].append((_moment(fields), number))
    except UserError as error:
      raise UserError(f"{where}: {error}" if where else str(error)) from None
  for user, own in events.items():
    numbers = [number for _, number in sorted(own)]
    items = tuple(found[number][1][0] for number in numbers)
    for length, number in enumerate(numbers, 1):
      found[number] = user, items, length
  return found


def _moment(fields: Mapping[str, Any]) -> float:
  """A log without times is in order."""
  if not has_column(fields, TIME):
    return 0.0
  time = column(fields, TIME)
  try:
    if re.fullmatch(r"\s*-?\d+(\.\d*)?([eE]\+?\d+)?\s*", str(time)):
      return float(time)
    moment = datetime.datetime.fromisoformat(str(time).strip())
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
  except ValueError:
    raise UserError(f"the time {time!r:.60} is neither a number nor an ISO date.") from None


def _join(runs: list[tuple[int, ...]], new: tuple[int, ...]) -> None:
  """Adds `new` to a user's runs, as part of one that it overlaps if there is any."""
  for place, old in enumerate(runs):
    if joined := _continued(old, new) or _continued(new, old):
      del runs[place]
      return _join(runs, joined)
  runs.append(new)


def _continued(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
  """Returns both as one if `second` starts within `first` and agrees with it, or else nothing."""
  for start in range(len(first)):
    if first[start : start + len(second)] == second[: len(first) - start]:
      return first + second[len(first) - start :]
  return ()


class _ByUser:
  """Tells `selection.in_splits` to keep each user's rows together."""

  split_key = staticmethod(user_of)

  def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
    return row


def _tables(
  source: str, wanted: Sequence[str], columns: Sequence[str] = ()
) -> Iterator[tuple[str, Iterable[Row]]]:
  def recognise(names: Iterable[str]) -> int:
    return len({*map(fold_name, names)} & {*wanted})

  for path, splits in files.find_files(source).values():
    rows = files.read_file(path, recognise, columns)
    whole = splits == SPLITS
    yield path, rows if whole else selection.in_splits(path, rows, splits, function=_ByUser())


def _literal(text: str) -> list[Any] | None:
  """Tables often hold a list as Python or JSON writes it."""
  if not (text := text.strip()).startswith("[") or not text.endswith("]"):
    return None
  try:
    value = ast.literal_eval(text)
  except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
    return None
  return value if isinstance(value, list) else None


def _as_id(value: Any) -> str:
  """pandas writes 12.0 in a column that has a blank."""
  return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
