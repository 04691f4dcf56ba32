"""A folder's `SHA256SUMS`. The hosts share the reading."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from rl_lm.checkpoints import bucket, files, sharing
from rl_lm.errors import RunError, UserError

SUMS = "SHA256SUMS"


def write_checksums(folder: Path) -> None:
  """Lists every file's hash, as `sha256sum` does. The last line shows that the list is whole."""
  sizes = sharing.first(lambda: files.sizes(folder))
  digests = sharing.spread(lambda name: _sha256(folder / name), sizes)
  lines = [f"{digest}  {name}\n" for name, digest in digests.items()]
  files.write_bytes(folder / SUMS, f"{''.join(lines)}# {len(lines)} files\n".encode())


def find_damage(folder: Path, within: Sequence[str] = ("",)) -> str | None:
  """Says how the files whose names start with one of `within` differ from their checksums."""
  listed = _listed(folder, tuple(within))
  if isinstance(listed, str):
    return listed

  def damage(name: str) -> str | None:
    try:
      same = _sha256(folder / name) == listed[name][0]
    except OSError as error:
      return _unreadable(folder, name, error)
    return None if same else f"{name} has changed since it was written"

  found = sharing.spread(damage, {name: size for name, (_, size) in listed.items()})
  return next(filter(None, found.values()), None)


@sharing.by_first
def _listed(folder: Path, within: tuple[str, ...]) -> dict[str, tuple[str, int]] | str:
  """Returns each file's checksum and size, or else what is wrong."""
  try:
    *lines, last = (folder / SUMS).read_bytes().decode(errors="replace").splitlines() or [""]
    sizes = files.sizes(folder)
  except OSError as error:
    return _unreadable(folder, SUMS, error)
  if last != f"# {len(lines)} files":
    return f"{SUMS} is incomplete"
  listed = {}
  for digest, _, name in (line.partition("  ") for line in lines):
    if name.startswith(within):
      if name not in sizes:
        return f"{name} is missing"
      listed[name] = digest, sizes[name]
  return listed


def _unreadable(folder: Path, name: str, error: OSError) -> str:
  """Raises if the fault may not be the file's, so that no sound checkpoint is set aside for it."""
  if isinstance(error, PermissionError):
    raise UserError(f"Cannot read {error.filename}. Check its permissions.") from None
  if bucket.holds(folder) and not isinstance(error, FileNotFoundError):
    raise RunError(f"Cannot read {folder / name}: {error}") from None
  return f"{name} cannot be read"


def _sha256(path: Path) -> str:
  with path.open("rb") as file:
    return hashlib.file_digest(file, "sha256").hexdigest()
