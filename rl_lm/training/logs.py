"""A stage's `metrics.jsonl` and `samples.jsonl`, and their copy for TensorBoard."""

import json
import math
import mmap
import os
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from absl import logging

from rl_lm.checkpoints import bucket, files, sharing
from rl_lm.checkpoints.mirror import Mirror
from rl_lm.training.events import EVENT_FILES, EventLog

_NAMES = ("metrics.jsonl", "samples.jsonl")
PUSH_SECONDS = 10.0  # A bucket gets the new lines at most this often, and before each save.
_PUSHER = ThreadPoolExecutor(1, "logs")


class Logs:
  """Appends to the logs, after dropping whatever they say of the steps that follow `step`.

  Every host has one, and the first host's does the writing.
  """

  @sharing.by_first
  def __init__(self, folder: Path, tensorboard: Path, step: int) -> None:
    metrics = folder / _NAMES[0]
    self._mirrors: list[Mirror] = []
    self._push: Future[None] | None = None
    with files.writing(folder):
      if bucket.holds(folder):
        self._mirrors = [Mirror(folder, *_NAMES), Mirror(tensorboard, EVENT_FILES)]
        folder, tensorboard = (mirror.local for mirror in self._mirrors)
      self._paths, self._tensorboard = [folder / name for name in _NAMES], tensorboard
      folder.mkdir(parents=True, exist_ok=True)
      logged, _ = (_cut(path, step) for path in self._paths)
      self._events = EventLog(tensorboard, step)
    self._send()
    self._pushed_at = time.monotonic()
    if logged < step:
      logging.warning("%s has lost its lines of steps %d to %d.", metrics, logged + 1, step)

  @sharing.by_first
  def write(
    self, step: int, metrics: Mapping[str, float], samples: Iterable[Mapping[str, Any]]
  ) -> None:
    """Adds a step's metrics and samples."""
    finite = {name: float(x) for name, x in metrics.items() if math.isfinite(x)}
    # JSON has no NaN, and a count should stay a whole number.
    line = {name: x if isinstance(x, int) else finite.get(name) for name, x in metrics.items()}
    for path, records in zip(self._paths, ([line], samples), strict=True):
      text = "".join(json.dumps({"step": step, **r}, default=str) + "\n" for r in records)
      with files.writing(path), path.open("a") as file:
        file.write(text)
    with files.writing(self._tensorboard):
      self._events.write(step, finite)
    if self._mirrors and time.monotonic() - self._pushed_at >= PUSH_SECONDS:
      if self._push:
        self._push.result()
      self._push, self._pushed_at = _PUSHER.submit(self._send), time.monotonic()

  @sharing.by_first
  def sync(self) -> None:
    """Waits until the lines so far would outlast this machine. Any thread may call it."""
    self._send()
    for path in self._paths:
      with files.writing(path):
        files.sync(path)

  def _send(self) -> None:
    for mirror in self._mirrors:
      mirror.push()


def _cut(path: Path, step: int) -> int:
  """Drops torn lines and later steps' from the end, and returns the last step that is left."""
  if not path.exists():
    path.touch()
  end = size = path.stat().st_size
  if not size:
    return 0
  last = 0
  with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
    while end:
      start = text.rfind(b"\n", 0, end - 1) + 1
      if (found := _step_of(text[start:end])) <= step:
        last = int(found)
        break
      end = start
  if end < size:
    os.truncate(path, end)
  return last


def _step_of(line: bytes) -> float:
  try:
    return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
  except (ValueError, KeyError, TypeError):
    return math.inf
