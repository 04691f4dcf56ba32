"""Finds the files that a source names, and the reader for each."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rl_lm.data.arff_rows import read_arff
from rl_lm.data.json_rows import read_json
from rl_lm.data.parquet_rows import read_parquet
from rl_lm.data.rows import Recognise, Row
from rl_lm.data.splits import SPLITS
from rl_lm.data.table_rows import read_table
from rl_lm.errors import UserError, suggest

_READERS: dict[str, Callable[[str, Recognise], Iterator[Row]]] = {
  ".jsonl": read_json,
  ".ndjson": read_json,
  ".json": read_json,
  ".parquet": read_parquet,
  ".arff": read_arff,
}
_HEADERLESS = (".data", ".test")
_SEPARATORS = {".csv": ",", ".tsv": "\t", **dict.fromkeys(_HEADERLESS, ",")}
EXTENSIONS = (*_READERS, *_SEPARATORS)
_COMPRESSED = re.compile(r"\.(?:gz|gzip|zst|zstd)$")
_SPLIT = re.compile(r"@(\w+)$")


class File(NamedTuple):
  """A path, and the splits of it that are wanted."""

  path: str
  splits: tuple[str, ...] = SPLITS


def find_files(source: str) -> dict[str, File]:
  """Returns the files in `FILE,GLOB@SPLIT,...`, under the shortest names that tell them apart."""
  # A name may hold a comma or brackets itself, so what exists is taken as it is.
  whole = _exists(_SPLIT.sub("", source)) or _exists(source)
  parts = [source] if whole else filter(None, map(str.strip, source.split(",")))
  found: dict[str, File] = {}
  for pattern, splits in map(_without_split, parts):
    for path in _matches(pattern):
      earlier = found.get(absolute := os.path.abspath(path), File(path, ())).splits
      found[absolute] = File(path, tuple(s for s in SPLITS if s in earlier + splits))
  if not found:
    raise UserError(f"{source!r} names no file. Give a path, such as train.jsonl.")
  folder = os.path.commonpath([os.path.dirname(path) for path in found])
  return {os.path.relpath(absolute, folder): file for absolute, file in found.items()}


def read_file(
  path: str, recognise: Recognise = lambda names: 0, columns: Sequence[str] = ()
) -> Iterator[Row]:
  """Yields a file's rows. The extension names the format, and `columns` stand in for a header."""
  if (suffix := extension(path)) in _HEADERLESS and not columns:
    raise UserError(
      f"{path}: a {suffix} file has no header. Name its columns in data.columns, with commas "
      "between."
    )
  if suffix in _SEPARATORS:
    return read_table(path, recognise, _SEPARATORS[suffix], columns)
  if suffix not in _READERS:
    raise UserError(
      f"{path}: cannot tell the format from the name. End it in one of {', '.join(EXTENSIONS)}."
    )
  return _READERS[suffix](path, recognise)


def _exists(path: str) -> bool:
  return os.path.exists(os.path.expanduser(path))


def _without_split(part: str) -> tuple[str, tuple[str, ...]]:
  if _exists(part) or not (match := _SPLIT.search(part)):
    return part, SPLITS
  if match[1] not in SPLITS:
    raise UserError(f"{part}: a file has no split {match[1]!r}. {suggest(match[1], SPLITS)}")
  return part[: match.start()], (match[1],)


def extension(path: str) -> str:
  """Returns the extension that names a format, without that of any compression."""
  return os.path.splitext(_COMPRESSED.sub("", path.lower()))[1]


def _matches(pattern: str) -> list[str]:
  path = os.path.expanduser(pattern)
  if os.path.isfile(path):
    return [path]
  if os.path.isdir(path):
    example = os.path.join(pattern, "train*.parquet")
    raise UserError(
      f"{pattern!r} is a folder. Name a file in it, or a pattern such as {example!r}."
    )
  if os.path.exists(path):
    raise UserError(f"{pattern!r} is not a regular file, which a resume needs. Save it as one.")
  if found := sorted(filter(os.path.isfile, glob.glob(path, recursive=True))):
    return found
  folder, name = os.path.split(path)
  beside = glob.glob("*", root_dir=folder or None)
  neighbours = [file for file in beside if extension(file) in EXTENSIONS]
  if 0 < len(neighbours) <= 20:
    raise UserError(f"{pattern}: no such file. {suggest(name, neighbours)}")
  raise UserError(f"{pattern}: no such file. Check the path (the current folder is {os.getcwd()}).")
