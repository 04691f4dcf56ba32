"""Finds the files that a source names, and the reader for each."""

import functools
import glob
import os
import re
from collections.abc import Callable, Iterator

from rl_lm.data.json_rows import read_json
from rl_lm.data.parquet_rows import read_parquet
from rl_lm.data.rows import Recognise, Row
from rl_lm.data.table_rows import read_table
from rl_lm.errors import UserError, suggest

_READERS: dict[str, Callable[[str, Recognise], Iterator[Row]]] = {
  ".jsonl": read_json,
  ".ndjson": read_json,
  ".json": read_json,
  ".csv": read_table,
  ".tsv": functools.partial(read_table, usual_separator="\t"),
  ".parquet": read_parquet,
}
_COMPRESSED = re.compile(r"\.(?:gz|gzip|zst|zstd)$")


def find_files(source: str) -> dict[str, str]:
  """Returns the paths in `FILE,GLOB,...`, each under the shortest name that tells them apart."""
  # A name may hold a comma or brackets itself, so what exists is taken as it is.
  whole = os.path.exists(os.path.expanduser(source))
  parts = [source] if whole else filter(None, map(str.strip, source.split(",")))
  found = {os.path.abspath(path): path for part in parts for path in _matches(part)}
  if not found:
    raise UserError(f"{source!r} names no file. Give a path, such as train.jsonl.")
  folder = os.path.commonpath([os.path.dirname(path) for path in found])
  return {os.path.relpath(absolute, folder): path for absolute, path in found.items()}


def read_file(path: str, recognise: Recognise = lambda names: 0) -> Iterator[Row]:
  """Yields a file's rows. The extension names the format."""
  if (extension := _extension(path)) not in _READERS:
    raise UserError(
      f"{path}: cannot tell the format from the name. End it in one of {', '.join(_READERS)}."
    )
  return _READERS[extension](path, recognise)


def _extension(path: str) -> str:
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
  neighbours = [file for file in beside if _extension(file) in _READERS]
  if 0 < len(neighbours) <= 20:
    raise UserError(f"{pattern}: no such file. {suggest(name, neighbours)}")
  raise UserError(f"{pattern}: no such file. Check the path (the current folder is {os.getcwd()}).")
