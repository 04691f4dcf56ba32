"""Writes files so that a kill, a power cut or a full disk leaves the old version or the new."""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rl_lm.errors import RunError, UserError

_SUMS = "SHA256SUMS"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
  """Reports a failure to write `path`. Each library has its own exception for a full disk."""
  try:
    yield
  except (UserError, RunError):
    raise
  except Exception as error:
    cause = getattr(error, "strerror", None) or str(error).partition(" [")[0][:400]
    raise RunError(
      f"Cannot write {path}: {cause}\nCheck the disk's free space and permissions. Earlier "
      "checkpoints are intact, and the same command goes on from the last."
    ) from error


def sync(*paths: Path) -> None:
  """Waits until these files, or the entries of these folders, are on the disk."""
  for path in paths:
    descriptor = os.open(path, os.O_RDONLY)
    try:
      os.fsync(descriptor)
    except OSError:
      if not path.is_dir():  # Some network file systems cannot sync a folder.
        raise
    finally:
      os.close(descriptor)


def write_bytes(path: Path, content: bytes) -> None:
  """Replaces `path` in one step, unless it holds `content` already."""
  partial = path.with_name(f"{path.name}.partial")
  with writing(path):
    if path.exists() and path.read_bytes() == content:
      return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
      partial.write_bytes(content)
      sync(partial)
      partial.replace(path)
    finally:
      partial.unlink(missing_ok=True)
    sync(path.parent)


def as_json(value: Any) -> bytes:
  """Returns the contents of a JSON file."""
  return (json.dumps(value, indent=2) + "\n").encode()


def write_json(path: Path, value: Any) -> None:
  """Replaces `path` in one step."""
  write_bytes(path, as_json(value))


def read_json(path: Path) -> dict[str, Any]:
  """Reads a JSON object that an earlier command wrote."""
  try:
    if isinstance(value := json.loads(path.read_bytes()), dict):
      return value
    cause = "it is not a JSON object"
  except (OSError, ValueError) as error:
    cause = getattr(error, "strerror", None) or str(error)
  raise UserError(f"Cannot read {path}: {cause}. Restore it, or choose a new workdir.")


@contextlib.contextmanager
def new_folder(path: Path, old_goes_to: Path | None = None) -> Iterator[Path]:
  """Gives an empty folder that becomes `path` once it is complete and on the disk."""
  partial = path.with_name(f"{path.name}.partial")
  with writing(path):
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


def unused(folder: Path, pattern: str) -> Path:
  """Returns the first free path whose name is `pattern`, with a number in place of `{}`."""
  paths = (folder / pattern.replace("{}", str(number)) for number in itertools.count(1))
  return next(path for path in paths if not path.exists())


def write_checksums(folder: Path) -> None:
  """Lists every file's hash, as `sha256sum` does. The last line shows that the list is whole."""
  files = sorted(path for path in folder.rglob("*") if path.is_file())
  lines = [f"{_sha256(path)}  {path.relative_to(folder).as_posix()}\n" for path in files]
  (folder / _SUMS).write_bytes(f"{''.join(lines)}# {len(lines)} files\n".encode())


def find_damage(folder: Path, within: Sequence[str] = ("",)) -> str | None:
  """Says how the files whose names start with one of `within` differ from their checksums."""
  name = _SUMS
  try:
    *lines, last = (folder / name).read_text("utf-8").splitlines() or [""]
    if last != f"# {len(lines)} files":
      return f"{name} is incomplete"
    for line in lines:
      digest, _, name = line.partition("  ")
      if name.startswith(tuple(within)) and not (folder / name).is_file():
        return f"{name} is missing"
      if name.startswith(tuple(within)) and _sha256(folder / name) != digest:
        return f"{name} has changed since it was written"
  except PermissionError as error:
    raise UserError(f"Cannot read {error.filename}. Check its permissions.") from None
  except (OSError, ValueError):
    return f"{name} cannot be read"
  return None


def _sha256(path: Path) -> str:
  with path.open("rb") as file:
    return hashlib.file_digest(file, "sha256").hexdigest()
