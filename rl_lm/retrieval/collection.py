"""Reads the judged queries of a test collection as the rows of a data set."""

import glob
import os
import re

from absl import logging

from rl_lm.data.files import find_files
from rl_lm.data.rows import Row
from rl_lm.data.splits import SPLITS, split_of
from rl_lm.errors import UserError, suggest
from rl_lm.retrieval.corpus import CORPUS_NAMES
from rl_lm.retrieval.judgments import gains_of, is_cranfield, read_qrels
from rl_lm.retrieval.records import Columns, Record, read_records

PREFIX = "collection:"
_COLUMNS = Columns(("_id", "query_id", "query-id", "qid", "id"), ("text", "query", "question"))
_QUERY_NAMES = ("queries", "queries.*", "topics*", "*.qry")
_QRELS_NAMES = ("qrels*", "*.qrels", "cranqrel*")
_SPLIT_NAMES = {"train": "train", "dev": "validation", "validation": "validation", "test": "test"}
_FILES = f"{PREFIX}QUERIES,QRELS,DOCUMENTS"


def read_collection(source: str) -> list[Row]:
  """Returns rows with the columns `query`, `query_id`, `relevant` and `corpus`.

  Args:
    source: `collection:FOLDER` or `collection:QUERIES,QRELS,DOCUMENTS`, and perhaps `@SPLIT`. That
      picks a folder's own judgments for the split if it has such, and else goes by a query's hash.
  """
  where, split = _without_split(source)
  if os.path.isdir(folder := os.path.expanduser(where)):
    _in_folder(folder, CORPUS_NAMES, "documents")
    query_paths, corpus = _in_folder(folder, _QUERY_NAMES, "queries"), where
    qrels_paths, split = _of_split(source, _in_folder(folder, _QRELS_NAMES, "judgments"), split)
  elif len(parts := where.split(",", 2)) == 3:
    query_paths, qrels_paths = ([f.path for f in find_files(p).values()] for p in parts[:2])
    corpus = parts[2].strip()
  else:
    raise UserError(f"{source}: there is no such folder. Name one, or write {_FILES}.")

  queries = _queries(query_paths, by_place=any(map(is_cranfield, qrels_paths)))
  judged: dict[str, dict[str, int]] = {}
  for path in qrels_paths:
    for name, grades in read_qrels(path).items():
      judged.setdefault(name, {}).update(gains_of(grades))
  usable = [name for name, query in queries.items() if query.text and judged.get(name)]
  # Either file may be a part of the other, but not both.
  if 2 * len(judged.keys() & queries) <= min(len(judged), len(queries)):
    raise UserError(
      f"{source}: the queries and the judgments do not match. The queries have ids such as "
      f"{list(queries)[:3]}, and the judgments {list(judged)[:3]}."
    )
  for names, fault in (
    (judged.keys() - queries, "are not among the queries"),
    ((judged.keys() & queries) - set(usable), "have no text or no relevant document"),
  ):
    if names:
      logging.warning(
        "%s: left out %d judged queries, such as %r, that %s.",
        source,
        len(names),
        min(names),
        fault,
      )
  return [
    Row(name, {"query": text, "query_id": name, "relevant": judged[name], "corpus": corpus})
    for name in usable
    if split in ("", split_of(text := queries[name].text))
  ]


def _without_split(source: str) -> tuple[str, str]:
  where = source.removeprefix(PREFIX)
  if os.path.isdir(os.path.expanduser(where)) or not (found := re.search(r"@(\w+)$", where)):
    return where, ""
  if found[1] not in _SPLIT_NAMES:
    raise UserError(f"{source}: there is no split {found[1]!r}. {suggest(found[1], SPLITS)}")
  return where[: found.start()], _SPLIT_NAMES[found[1]]


def _in_folder(folder: str, patterns: tuple[str, ...], what: str) -> list[str]:
  """Returns the files that have the first of these names, or are in a folder that has it."""
  for pattern in patterns:
    names = (name for p in (pattern, f"{pattern}/**") for name in glob.glob(p, root_dir=folder))
    if paths := sorted(os.path.join(folder, name) for name in names):
      return list(filter(os.path.isfile, paths))
  raise UserError(f"{folder} has no {what}. Name them {' or '.join(patterns)}, or write {_FILES}.")


def _of_split(source: str, paths: list[str], split: str) -> tuple[list[str], str]:
  """Returns the judgments to read, and the split that is still to be taken of their queries."""
  own: dict[str, list[str]] = {}
  for path in paths:
    for word in _SPLIT_NAMES.keys() & re.findall("[a-z]+", os.path.basename(path)):
      own.setdefault(_SPLIT_NAMES[word], []).append(path)
  if not own or (len(own) == 1 and not split):
    return paths, split
  if split not in own:
    raise UserError(
      f"{source}: it has judgments for {' and '.join(f'@{name}' for name in sorted(own))}. Name "
      f"one of those, or split one file's queries with {_FILES}@{split or 'train'}."
    )
  if len(own[split]) > 1:
    logging.warning("%s joins %s. To read one, write %s.", source, ", ".join(own[split]), _FILES)
  return own[split], ""


def _queries(paths: list[str], by_place: bool) -> dict[str, Record]:
  queries: dict[str, Record] = {}
  for path in paths:
    if (records := read_records(path, _COLUMNS)) is None:
      raise UserError(f"{path}: cannot tell its format. docs/retrieval.md lists those of queries.")
    for place, query in enumerate(records, 1):
      name = str(place) if by_place else query.id
      if not name:
        raise UserError(f"{query.where}: the query has no id. Give it one, as `_id`.")
      if (earlier := queries.setdefault(name, query)).text != query.text:
        raise UserError(f"{query.where}: the id {name!r} is also that of {earlier.where}.")
  return queries
