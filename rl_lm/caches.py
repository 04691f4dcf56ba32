"""The user's cache folder, and the writing of a file in it."""

import os
import tempfile
from pathlib import Path


def cache_folder(kind: str) -> Path:
  """Returns where this kind of thing is kept, unless the user names a place."""
  return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rl_lm" / kind


def put_in_place(path: Path, content: bytes) -> None:
  """Writes by a rename, so that threads, processes and hosts can share a folder with no lock."""
  path.parent.mkdir(parents=True, exist_ok=True)
  with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
    file.write(content)
  os.replace(file.name, path)
