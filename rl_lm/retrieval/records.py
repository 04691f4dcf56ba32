"""Reads documents or queries, in any of the field's formats, as an id and named texts."""

import html
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rl_lm.data import columns, files
from rl_lm.data.streams import read_lines, read_text
from rl_lm.errors import UserError

_LIKE_AN_ID = re.compile(r"(?i:^id[ _-]|(?:^(?:pmc?|[gu]?u|paper|page)?|[ _.-])id$)|[a-z]I[Dd]$")
_SMART_START = re.compile(r"\.I\s+(\S+)")
_SMART_FIELD = re.compile(r"\.([A-Z])")
_TREC_START = re.compile(r"<(doc|top)(?:\s[^<>]*)?>", re.IGNORECASE)
_TAG = re.compile(r"<!--.*?-->|<[/?!]?[a-zA-Z][^<>]*>", re.DOTALL)
_DOCNO = re.compile(r"<docno>(.*?)</docno>", re.IGNORECASE | re.DOTALL)
_ID_ATTRIBUTE = re.compile(r"""<doc\s[^<>]*?\bid=["']([^"']+)["'][^<>]*>""", re.IGNORECASE)
_DOC_HEADER = re.compile(r"<(docid|dochdr|docoldno)>.*?</\1>", re.IGNORECASE | re.DOTALL)
_TOPIC_LABEL = re.compile(r"\s*(?:Number|Topic|Description):")


class Record(NamedTuple):
  """A document or a query. `id` is empty if its file gives none, and `where` is for errors."""

  where: str
  id: str
  title: str
  text: str


class Columns(NamedTuple):
  """What a table may call its ids and its texts, in order of preference."""

  ids: Sequence[str]
  texts: Sequence[str]


def read_records(path: str, names: Columns) -> Iterator[Record] | None:
  """Returns a file's records, or None if it is plain text."""
  start = next(read_text(path, warn=False), "").lstrip()[:4096]
  first = start.partition("\n")[0].strip()
  if _SMART_START.fullmatch(first):
    return _smart(path)
  if start.startswith("<") and (found := _TREC_START.search(start)):
    return _trec(path, found[1].lower())
  if (extension := files.extension(path)) == ".tsv" and first.count("\t") == 1:
    is_header = set(first.lower().split("\t")) & {*names.ids, *names.texts}
    if not is_header:
      return _id_and_text(path)
  return _rows(path, names) if extension in files.EXTENSIONS else None


def _rows(path: str, names: Columns) -> Iterator[Record]:
  for row in files.read_file(path, lambda found: len({*map(str.lower, found)} & {*names.texts})):
    where = f"{path}:{row.place}"
    fields = {name.lower(): value for name, value in row.fields.items()} | row.fields
    if not any(name in fields for name in names.texts):
      raise UserError(
        f"{where}: no column holds the text. Name one of {', '.join(row.fields)} as one of "
        f"{', '.join(names.texts)}."
      )
    record = Record(where, *(_first(where, fields, n) for n in (names.ids, ["title"], names.texts)))
    # Numbering the rows instead could match the judgments to the wrong documents.
    like = (n for n in row.fields if n.lower() in names.ids or _LIKE_AN_ID.search(n))
    if not record.id and (column := next(like, None)):
      raise UserError(f"{where}: it has a column {column!r}, but no id. Put the id in `_id`.")
    yield record


def _first(where: str, fields: dict[str, Any], names: Sequence[str]) -> str:
  for name in names:
    if not columns.is_blank(value := fields.get(name)):
      if not columns.is_scalar(value):
        raise UserError(f"{where}: {name!r} must be text, but is {value!r:.60}.")
      return str(value).strip()
  return ""


def _id_and_text(path: str) -> Iterator[Record]:
  """MS MARCO's TSV, which has no header and no quoting."""
  for number, line in enumerate(read_lines(path), 1):
    if line.strip():
      name, tab, text = line.partition("\t")
      if not tab:
        raise UserError(f"{path}:{number}: expected an id, a tab and a text.")
      yield Record(f"{path}:{number}", name.strip(), "", text.strip())


def _smart(path: str) -> Iterator[Record]:
  """Cranfield's format: `.I id`, then `.T` before the title and `.W` before the text."""
  records: list[tuple[str, str, dict[str, list[str]]]] = []
  field = ""
  for number, line in enumerate(map(str.strip, read_lines(path)), 1):
    if found := _SMART_START.fullmatch(line):
      records.append((f"{path}:{number}", found[1], {"T": [], "W": []}))
      field = ""
    elif found := _SMART_FIELD.fullmatch(line):
      # One of Cranfield's abstracts has stray marks for the author and the source in it.
      if field != "W" or found[1] not in "AB":
        field = found[1]
    elif field in ("T", "W"):
      records[-1][2][field].extend(line.split())
  for where, name, words in records:
    yield Record(where, name, " ".join(words["T"]), " ".join(words["W"]))


def _trec(path: str, tag: str) -> Iterator[Record]:
  """TREC's SGML: documents in `<DOC>`, or topics in `<top>`."""
  *blocks, rest = re.split(f"(?i)</{tag}>", "".join(read_text(path)))
  for number, block in enumerate(blocks, 1):
    where = f"{path}: <{tag}> {number}"
    if len(_TREC_START.findall(block)) != 1:
      raise UserError(f"{where} is not closed, or not opened.")
    if tag == "top":
      text = _topic_part(block, "title") or _topic_part(block, "desc")
      # The early topics are numbered 051, and their judgments 51.
      yield Record(where, re.sub(r"^0+(?=\d+$)", "", _topic_part(block, "num")), "", text)
    elif found := _DOCNO.search(block) or _ID_ATTRIBUTE.search(block):
      yield Record(
        where, found[1].strip(), "", _plain(_DOC_HEADER.sub(" ", _DOCNO.sub(" ", block)))
      )
    else:
      raise UserError(f"{where} has no <DOCNO>.")
  if _TREC_START.search(rest):
    raise UserError(f"{path}: the last <{tag}> is not closed. Is the file cut short?")


def _topic_part(block: str, tag: str) -> str:
  found = re.search(f"(?i)<{tag}>([^<]*)", block)  # A topic's tags are seldom closed.
  return _plain(_TOPIC_LABEL.sub("", found[1], count=1)) if found else ""


def _plain(markup: str) -> str:
  return " ".join(html.unescape(_TAG.sub(" ", markup)).split())
