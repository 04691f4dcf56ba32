"""Reads the documents to be searched."""

import glob
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from absl import logging

from rl_lm.data.files import find_files
from rl_lm.data.streams import read_lines, read_text
from rl_lm.errors import UserError
from rl_lm.retrieval.records import Columns, Record, read_records
from rl_lm.tasks import synonyms

_COLUMNS = Columns(
  ids=("_id", "id", "doc_id", "docid", "docno", "document_id", "pid", "passage_id", "corpus-id"),
  texts=("text", "contents", "content", "body", "passage", "document", "abstract"),
)
# What a collection's folder calls its documents: BEIR, MS MARCO, Cranfield and its kin, TREC.
CORPUS_NAMES = ("corpus", "corpus.*", "collection.tsv*", "*.all", "*.all.*", "docs", "docs.*")


class Document(NamedTuple):
  """A document, with the id by which judgments name it."""

  id: str
  text: str
  title: str = ""

  @property
  def contents(self) -> str:
    """What is searched: the title and the text. A text that opens with its title is enough."""
    opens = self.text.startswith(self.title) and not self.text[len(self.title) :][:1].isalnum()
    return self.text if opens else f"{self.title} {self.text}".strip()


def read_corpus(source: str) -> list[Document]:
  """Returns the documents of a folder, or of `FILE,GLOB,...`, in order."""
  if source == synonyms.CORPUS:
    return [Document(*entry) for entry in synonyms.documents().items()]
  paths = _files(source)
  documents: list[Document] = []
  places: dict[str, str] = {}
  for name, path in paths.items():
    records = read_records(path, _COLUMNS) or _plain(name, path, alone=len(paths) == 1)
    for number, record in enumerate(records, 1):
      key = record.id or (str(number) if len(paths) == 1 else f"{name}:{number}")
      if key in places:
        raise UserError(
          f"{record.where}: the id {key!r} is also that of {places[key]}. Change one."
        )
      places[key] = record.where
      documents.append(Document(key, record.text, record.title))
  if not any(document.contents for document in documents):
    raise UserError(f"{source} holds no document with any text.")
  return documents


def _files(source: str) -> dict[str, str]:
  if not os.path.isdir(folder := os.path.expanduser(source)):
    return {name: file.path for name, file in find_files(source).items()}
  for pattern in CORPUS_NAMES:
    if usual := sorted(glob.glob(pattern, root_dir=folder)):
      if pattern.startswith("docs") and (others := _other_documents(folder, usual)):
        logging.warning("Only %s in %s is read, and not %s.", usual[0], source, others[0])
      parts = {name: _files(os.path.join(folder, name)) for name in usual}
      if len(parts) == 1:
        return parts[usual[0]]
      return {os.path.relpath(p, folder): p for part in parts.values() for p in part.values()}
  paths = {
    n: os.path.join(folder, n) for n in sorted(glob.glob("**", root_dir=folder, recursive=True))
  }
  return {name: path for name, path in paths.items() if os.path.isfile(path)}


def _other_documents(folder: str, read: list[str]) -> list[str]:
  """Among a user's own files, `docs` may be only one of many."""
  names = sorted(set(glob.glob("*", root_dir=folder)) - set(read))
  return [name for name in names if not re.search("(?i)quer|qrel|qry|topic|readme|licen", name)]


def _plain(name: str, path: str, alone: bool) -> Iterator[Record]:
  """One of several text files is a document. A lone one has a document on each line."""
  if "\0" in (start := next(read_text(path, warn=False), "")) or start.startswith("%PDF-"):
    raise UserError(f"{path} is not text. Convert it, or name the other files with a glob.")
  if not alone:
    yield Record(path, name, "", "".join(read_text(path)).strip())
    return
  for number, line in enumerate(read_lines(path), 1):
    if number == 1 and line.lstrip().startswith("<") and line.rstrip().endswith(">"):
      raise UserError(
        f"{path} is markup, but has no <DOC>. Convert it to JSONL, with _id and text."
      )
    if line.strip():
      yield Record(f"{path}:{number}", str(number), "", line.strip())
