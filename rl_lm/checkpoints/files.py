"""Writes files so that a kill, a power cut or a full disk leaves the old version or the new.

A path may be in a bucket.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_lm.checkpoints import bucket, lease
from rl_lm.checkpoints.sharing import by_first
from rl_lm.errors import RunError, UserError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
  """Reports a failure to write `path`. Each library has its own exception for a full disk."""
  try:
    lease.check(path)
    yield
  except (UserError, RunError):
    raise
  except Exception as error:
    cause = getattr(error, "strerror", None) or str(error).partition(" [")[0][:400]
    suspects = "network, and the bucket's" if bucket.holds(path) else "disk's free space and"
    raise RunError(
      f"Cannot write {path}: {cause}\nCheck the {suspects} permissions. Earlier "
      "checkpoints are intact, and the same command goes on from the last."
    ) from error


def sync(*paths: Path) -> None:
  """Waits until these local files, or the entries of these folders, are on the disk."""
  for path in paths:
    descriptor = os.open(path, os.O_RDONLY)
    try:
      os.fsync(descriptor)
    except OSError:
      if not path.is_dir():  # Some network file systems cannot sync a folder.
        raise
    finally:
      os.close(descriptor)


@by_first
def write_bytes(path: Path, content: bytes) -> None:
  """Replaces `path` in one step, unless it holds `content` already."""
  with writing(path):
    if path.exists() and path.read_bytes() == content:
      return
    if bucket.holds(path):
      bucket.write(path, content)
      return
    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
      partial.write_bytes(content)
      sync(partial)
      partial.replace(path)
    finally:
      partial.unlink(missing_ok=True)
    sync(path.parent)


def as_json(value: Any) -> bytes:
  """Returns the contents of a JSON file. JSON has no infinity, but its readers take 1e999 so."""
  # The line of a string ends in a quote, so no text is touched.
  text = re.sub(r"(?m)(?<=[ -])Infinity(?=,?$)", "1e999", json.dumps(value, indent=2))
  return (text + "\n").encode()


@by_first
def write_json(path: Path, value: Any) -> None:
  """Replaces `path` in one step."""
  write_bytes(path, as_json(value))


@by_first
def read_json(path: Path) -> dict[str, Any]:
  """Reads a JSON object that an earlier command wrote."""
  try:
    if isinstance(value := json.loads(path.read_bytes()), dict):
      return value
    cause = "it is not a JSON object"
  except (OSError, ValueError) as error:
    cause = getattr(error, "strerror", None) or str(error)
  raise UserError(f"Cannot read {path}: {cause}. Restore it, or choose a new workdir.")


@by_first
def exists(path: Path) -> bool:
  """Gives every host the same answer."""
  return path.exists()


@by_first
def unused(folder: Path, pattern: str) -> Path:
  """Returns the first free path whose name is `pattern`, with a number in place of `{}`."""
  paths = (folder / pattern.replace("{}", str(number)) for number in itertools.count(1))
  return next(path for path in paths if not path.exists())


def sizes(folder: Path) -> dict[str, int]:
  """Returns the size of every file under `folder`, by its path from there, in order."""
  if bucket.holds(folder):
    return bucket.sizes(folder)

  def refuse(error: OSError) -> None:
    if isinstance(error, PermissionError):
      raise error

  walk = os.walk(folder, onerror=refuse, followlinks=True)
  found = sorted(Path(parent, name) for parent, _, names in walk for name in names)
  return {p.relative_to(folder).as_posix(): p.stat().st_size for p in found if p.is_file()}


@contextlib.contextmanager
def new_folder(path: Path, old_goes_to: Path | None = None) -> Iterator[Path]:
  """Gives one host an empty local folder that becomes `path` once it is complete and durable."""
  with writing(path), (_uploaded if bucket.holds(path) else _renamed)(path, old_goes_to) as folder:
    yield folder


@contextlib.contextmanager
def _renamed(path: Path, old_goes_to: Path | None) -> Iterator[Path]:
  partial = path.with_name(f"{path.name}.partial")
  shutil.rmtree(partial, ignore_errors=True)
  partial.mkdir(parents=True)
  try:
    yield partial
    sync(*partial.rglob("*"), partial)
    if old_goes_to and path.exists():
      old_goes_to.parent.mkdir(exist_ok=True)
      path.rename(old_goes_to)
    partial.rename(path)
  finally:
    shutil.rmtree(partial, ignore_errors=True)
  sync(path.parent, path.parent.parent)


@contextlib.contextmanager
def _uploaded(path: Path, old_goes_to: Path | None) -> Iterator[Path]:
  with tempfile.TemporaryDirectory(prefix="rl_lm_") as name:
    with writing(Path(name)):
      yield Path(name)
    lease.check(path)
    if old_goes_to and path.exists():
      with bucket.replacing(old_goes_to):
        bucket.copy(path, old_goes_to)
    with bucket.replacing(path):
      bucket.upload(Path(name), path)
