"""Logs in a bucket. They are written to a local copy, whose new bytes are sent on."""

import tempfile
import threading
from pathlib import Path

from rl_lm.checkpoints import bucket, files


class Mirror:
  """A local copy of the files in a bucket's `folder` that match one of `patterns`.

  Attributes:
    local: The copy. Between two pushes a file in it may grow or shrink, but not both.
  """

  def __init__(self, folder: Path, *patterns: str) -> None:
    self._folder, self._guard = folder, threading.Lock()
    self._temporary = tempfile.TemporaryDirectory(prefix="rl_lm_")
    self.local = Path(self._temporary.name)
    bucket.remove(folder / bucket.PIECE)  # A kill may have left it.
    for pattern in patterns:
      for path in folder.glob(pattern):
        bucket.download(path, self.local / path.name)
    self._sent = files.sizes(self.local)

  def push(self) -> None:
    """Makes the bucket's files equal to the local ones."""
    with self._guard:
      now = files.sizes(self.local)
      for name in sorted(self._sent | now):
        if self._sent.get(name) != now.get(name):
          with files.writing(self._folder / name):
            self._send(name, now.get(name))

  def _send(self, name: str, size: int | None) -> None:
    target, sent = self._folder / name, self._sent.pop(name, 0)
    if size is None:
      bucket.remove(target)
      return
    with (self.local / name).open("rb") as file:
      file.seek(sent)
      # The size shows if a request that was retried has appended twice.
      if not (0 < sent < size and bucket.append(target, file.read(size - sent)) == size):
        file.seek(0)
        bucket.write(target, file.read(size))
    self._sent[name] = size
