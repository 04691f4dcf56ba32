"""Paths in Google Cloud Storage, and what stands in there for renaming and appending.

An object appears whole or not at all, and is durable once its upload has returned. The paths are
etils.epath's, as Orbax's are, and they read as pathlib's do. Local paths import none of that.
"""

import contextlib
import functools
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from rl_lm.errors import UserError

_SCHEME = "gs://"
PIECE = ".appending"  # Holds the new bytes while `append` works.
CREDENTIALS = (
  "Run `gcloud auth application-default login`, or use a service account, with the role Storage "
  "Object User on the bucket."
)


def holds(path: str | Path) -> bool:
  """Whether the path is in a bucket."""
  return str(path).startswith(_SCHEME)


def as_path(name: str | Path) -> Path:
  """Returns an absolute local path, or one in a bucket that this host can list."""
  if not holds(name):
    if "://" in str(name):
      raise UserError(f"{str(name)!r} must be a local path or gs://BUCKET/FOLDER.")
    return Path(name).expanduser().absolute()
  # The clients would take the other characters for patterns, or for parts of a URL.
  parts = re.fullmatch(r"gs://([\w.-]+)/([\w.,=+@/-]+)", str(name).rstrip("/"))
  if not parts or {"", ".", ".."} & set(parts[2].split("/")):
    raise UserError(
      f"{str(name)!r} must be gs://BUCKET/FOLDER, in letters, digits and the signs _.,=+@-/"
    )
  try:
    _client().call("GET", "b/{}/o", parts[1], prefix=parts[2], maxResults=1)
  except ImportError:
    raise UserError(f"{name} needs gcsfs. Run `pip install gcsfs`.") from None
  except FileNotFoundError:
    raise UserError(f"There is no bucket {parts[1]}. Check its name, or create it.") from None
  except Exception as error:
    raise UserError(f"Cannot list {name}: {error}\nCheck the network. {CREDENTIALS}") from None
  from etils import epath

  return cast(Path, epath.Path(str(name)))


def sizes(folder: Path) -> dict[str, int]:
  """Returns the size of every object under `folder`, by its path from there."""
  prefix = f"{str(folder).removeprefix(_SCHEME)}/"
  found = _client().find(str(folder), detail=True)
  return {
    name.removeprefix(prefix): entry["size"]
    for name, entry in found.items()
    if name.startswith(prefix) and entry["type"] == "file" and not name.endswith("/")
  }


def write(path: Path, content: bytes) -> None:
  """Creates or replaces an object."""
  _client().pipe_file(str(path), content)


def append(path: Path, content: bytes) -> int:
  """Adds to an object without uploading the rest again, and returns its new size."""
  piece = path.parent / PIECE
  write(piece, content)
  _client().merge(str(path), [str(path), str(piece)])
  _client().rm_file(str(piece))
  return _client().size(str(path))


def remove(path: Path) -> None:
  """Deletes an object or a folder, if it is there."""
  with contextlib.suppress(FileNotFoundError):
    _client().rm(str(path), recursive=True)


def copy(source: Path, target: Path) -> None:
  """Copies an object or a folder within the store."""
  for name in sizes(source) or [""]:
    _client().cp_file(str(source / name), str(target / name))


def upload(source: Path, target: Path) -> None:
  """Copies a local folder's files into `target`."""
  found = (path for path in source.rglob("*") if path.is_file())
  for path in sorted(found, key=lambda path: path.name == "config.json"):  # It marks a model.
    _client().put_file(str(path), str(target / path.relative_to(source).as_posix()))


def download(source: Path, target: Path) -> None:
  """Copies an object or a folder to a local path."""
  for name in sizes(source) or [""]:
    if ".." not in Path(name).parts and not name.startswith("/"):  # An object can have any name.
      (target / name).parent.mkdir(parents=True, exist_ok=True)
      _client().get_file(str(source / name), str(target / name))


def local_copy(name: str | Path) -> str | Path:
  """Downloads a file or a folder for as long as the process lives. Any other name is returned."""
  if not holds(name):
    return name
  source = as_path(name)
  target = Path(tempfile.mkdtemp(dir=_downloads().name)) / source.name
  try:
    download(source, target)
  except FileNotFoundError:
    raise UserError(f"{name} does not exist.") from None
  return target


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[None]:
  """Empties `folder` for the block to fill. Until then, `FOLDER.partial` says that it is torn."""
  mark = folder.parent / f"{folder.name}.partial"
  write(mark, b"")
  remove(folder)
  yield
  remove(mark)


def discard_torn(parent: Path, pattern: str) -> None:
  """Deletes the folders named like `pattern` that `replacing` did not finish."""
  for mark in list(parent.glob(f"{pattern}.partial")):
    remove(parent / mark.stem)
    remove(mark)


@functools.cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
  return tempfile.TemporaryDirectory(prefix="rl_lm_")


@functools.cache
def _client() -> Any:
  """Returns the gcsfs client that epath, and so Orbax, uses too."""
  os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
  if "GCSFS_DEBUG" not in os.environ:  # It logs a traceback for each error that it then raises.
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
  from etils.epath import backend

  client = backend.fsspec_backend.fs(_SCHEME)
  client.dircache.use_listings_cache = False  # It would hide what other hosts have written.
  client.dircache.clear()
  return client
