"""TensorBoard's event files.

tensorboardX's own writer cannot take steps back, and on a full disk its thread dies and the next
call blocks for ever. So this borrows only its encoding.
"""

import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

EVENT_FILES = "events.out.tfevents.*.rl_lm"
_HEADER, _CHECKSUM = 12, 4


class EventLog:
  """Writes scalars to a new file, after cutting the steps that follow `step` from earlier ones."""

  def __init__(self, folder: Path, step: int) -> None:
    self._folder = folder
    self._path: Path | None = None
    for path in folder.glob(EVENT_FILES):
      kept = max((end for e, end in read_events(path) if 0 < e.step <= step), default=0)
      if not kept:
        path.unlink()
      elif kept < path.stat().st_size:
        os.truncate(path, kept)

  def write(self, step: int, scalars: Mapping[str, float]) -> None:
    """Adds one step's values."""
    from tensorboardX.proto.event_pb2 import Event, SessionLog  # It is slow to import.
    from tensorboardX.record_writer import masked_crc32c

    now = time.time()
    values: Any = {"value": [{"tag": tag, "simple_value": x} for tag, x in scalars.items()]}
    events = [Event(wall_time=now, step=step, summary=values)]
    if self._path is None:
      self._folder.mkdir(parents=True, exist_ok=True)
      self._path = self._folder / f"events.out.tfevents.{int(now)}.{step:09d}.rl_lm"
      # START makes a running TensorBoard forget what it has read from this step on.
      start = Event(wall_time=now, step=step, session_log=SessionLog(status=SessionLog.START))
      events[:0] = [Event(wall_time=now, file_version="brain.Event:2"), start]
    with self._path.open("ab") as file:
      for data in (event.SerializeToString() for event in events):
        for part in (len(data).to_bytes(8, "little"), data):
          file.write(part + masked_crc32c(part).to_bytes(_CHECKSUM, "little"))


def read_events(path: Path) -> Iterator[tuple[Any, int]]:
  """Yields each event up to the first torn one, with the place in the file where it ends."""
  from google.protobuf.message import DecodeError
  from tensorboardX.proto.event_pb2 import Event

  content, start = path.read_bytes(), 0
  while length := int.from_bytes(content[start : start + 8], "little"):
    if (end := start + _HEADER + length + _CHECKSUM) > len(content):
      return
    try:
      yield Event.FromString(content[start + _HEADER : end - _CHECKSUM]), end
    except DecodeError:
      return
    start = end
