"""One stage's checkpoints. This is the only module that calls Orbax."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orbax.checkpoint.experimental.v1 as ocp

from rl_lm.errors import UserError
from rl_lm.types import PyTree

FORMAT_VERSION = 1


class CheckpointStore:
  """A folder with a subfolder for each saved step, of which the newest `keep` are kept.

  A checkpoint holds named trees of arrays, and a JSON record of everything else. Orbax writes it
  under a temporary name, so a folder named by a number alone is complete.
  """

  def __init__(self, folder: Path, keep: int = 1) -> None:
    self._folder, self._keep = folder.absolute(), keep

  def steps(self) -> list[int]:
    """Returns the saved steps, oldest first."""
    return sorted(int(path.name) for path in self._folder.glob("*") if path.name.isdigit())

  def save(self, step: int, trees: Mapping[str, PyTree], record: Mapping[str, Any]) -> None:
    """Writes a checkpoint, and only then deletes old ones."""
    self._folder.mkdir(parents=True, exist_ok=True)
    metadata = {"format": FORMAT_VERSION, "record": dict(record)}
    ocp.save_checkpointables(self._folder / str(step), dict(trees), custom_metadata=metadata)
    for old in self.steps()[: -self._keep]:
      # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
      shutil.rmtree((self._folder / str(old)).rename(self._folder / f"{old}.deleted"))

  def record(self) -> dict[str, Any]:
    """Reads the newest checkpoint's record."""
    metadata: Any = ocp.checkpointables_metadata(self._newest()).custom_metadata
    if metadata["format"] > FORMAT_VERSION:
      raise UserError(
        f"{self._newest()} has format {metadata['format']}, and this rl_lm reads up to "
        f"{FORMAT_VERSION}. Upgrade rl_lm."
      )
    return metadata["record"]

  def load(self, abstract: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """Reads the named trees of the newest checkpoint, with the shardings of `abstract`."""
    self.record()  # Refuses a format from the future.
    return ocp.load_checkpointables(self._newest(), dict(abstract))

  def _newest(self) -> Path:
    return self._folder / str(self.steps()[-1])
