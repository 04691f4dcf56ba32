"""Keeps a server's answers on the disk, so that nothing is paid for twice."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from absl import logging

from rl_lm.caches import cache_folder, put_in_place
from rl_lm.judge_options import NO_CACHE


def fingerprint(question: Any) -> str:
  """Returns the name under which the answer to a question of plain values is kept."""
  return hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()


class Cache:
  """A JSON file for each answer. Threads, processes and hosts may share the folder."""

  def __init__(self, folder: str, kind: str = "judges") -> None:
    self._folder = Path(folder).expanduser() if folder else cache_folder(kind)
    self._on, self._warned = folder != NO_CACHE, False

  def get(self, name: str) -> Any:
    """Returns the answer, or None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError):
      return json.loads(self._path(name).read_bytes()) if self._on else None

  def put(self, name: str, answer: Any) -> None:
    """Keeps an answer. A cache that cannot be written does not stop the run."""
    if not self._on:
      return
    try:
      put_in_place(self._path(name), json.dumps(answer).encode())
    except OSError as error:
      if not self._warned:
        logging.warning("Answers cannot be cached in %s: %s", self._folder, error)
      self._warned = True

  def _path(self, name: str) -> Path:
    return self._folder / name[:2] / f"{name}.json"
