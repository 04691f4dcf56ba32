"""Keeps a server's answers on the disk, so that nothing is paid for twice."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from absl import logging

from rl_lm.judge_options import NO_CACHE


def fingerprint(question: Any) -> str:
  """Returns the name under which the answer to a question of plain values is kept."""
  return hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()


class Cache:
  """A JSON file for each answer, put in place by a rename.

  So threads, processes and hosts on a network disk can share a folder with no lock.
  """

  def __init__(self, folder: str, kind: str = "judges") -> None:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    self._folder = Path(folder).expanduser() if folder else caches / "rl_lm" / kind
    self._on, self._warned = folder != NO_CACHE, False

  def get(self, name: str) -> Any:
    """Returns the answer, or None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
      return json.loads(self._path(name).read_bytes()) if self._on else None

  def put(self, name: str, answer: Any) -> None:
    """Keeps an answer. A cache that cannot be written does not stop the run."""
    if not self._on:
      return
    path = self._path(name)
    try:
      path.parent.mkdir(parents=True, exist_ok=True)
      with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
        json.dump(answer, file)
      os.replace(file.name, path)
    except OSError as error:
      if not self._warned:
        logging.warning("Answers cannot be cached in %s: %s", self._folder, error)
      self._warned = True

  def _path(self, name: str) -> Path:
    return self._folder / name[:2] / f"{name}.json"
