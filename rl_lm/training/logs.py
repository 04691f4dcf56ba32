"""A stage's `metrics.jsonl` and `samples.jsonl`, and their copy for TensorBoard."""

import json
import math
import mmap
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from absl import logging

from rl_lm.checkpoints.files import writing
from rl_lm.training.events import EventLog


class Logs:
  """Appends to the logs, after dropping whatever they say of the steps that follow `step`."""

  def __init__(self, folder: Path, tensorboard: Path, step: int) -> None:
    self.paths = [folder / "metrics.jsonl", folder / "samples.jsonl"]
    self._tensorboard = tensorboard
    with writing(folder):
      folder.mkdir(parents=True, exist_ok=True)
      logged, _ = (_cut(path, step) for path in self.paths)
      self._events = EventLog(tensorboard, step)
    if logged < step:
      logging.warning("%s has lost its lines of steps %d to %d.", self.paths[0], logged + 1, step)

  def write(
    self, step: int, metrics: Mapping[str, float], samples: Iterable[Mapping[str, Any]]
  ) -> None:
    """Adds a step's metrics and samples."""
    finite = {name: float(x) for name, x in metrics.items() if math.isfinite(x)}
    # JSON has no NaN, and a count should stay a whole number.
    line = {name: x if isinstance(x, int) else finite.get(name) for name, x in metrics.items()}
    for path, records in zip(self.paths, ([line], samples), strict=True):
      text = "".join(json.dumps({"step": step, **r}, default=str) + "\n" for r in records)
      with writing(path), path.open("a") as file:
        file.write(text)
    with writing(self._tensorboard):
      self._events.write(step, finite)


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
