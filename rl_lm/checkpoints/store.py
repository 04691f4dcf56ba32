"""A run's checkpoints: finding a sound one, writing in the background, and pruning."""

import dataclasses
import functools
import json
import math
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from absl import logging

from rl_lm.checkpoints import files
from rl_lm.errors import UserError
from rl_lm.types import PyTree

FORMAT_VERSION = 1

_RECORD = "record.json"
_WRITER = ThreadPoolExecutor(1, "checkpoints")


def check_format(path: Path, contents: Mapping[str, Any]) -> None:
  """Refuses a file that a later version wrote."""
  if contents.get("format") not in range(1, FORMAT_VERSION + 1):
    raise UserError(
      f"{path} has format {contents.get('format')}, and this rl_lm reads up to {FORMAT_VERSION}. "
      "Upgrade rl_lm."
    )


@dataclasses.dataclass(frozen=True)
class Checkpoint:
  """A folder `STAGE/STEP` with named trees of arrays, a record of all else, and checksums."""

  path: Path

  @property
  def name(self) -> str:
    """Such as `rl/50`."""
    return f"{self.path.parent.name}/{self.path.name}"

  @functools.cached_property
  def record(self) -> dict[str, Any]:
    """What was saved beside the arrays, or nothing if that is damaged."""
    if files.find_damage(self.path, [_RECORD]) or not (self.path / _RECORD).exists():
      return {}
    record = files.read_json(self.path / _RECORD)
    check_format(self.path, record)
    return record

  def damage(self, tree: str = "") -> str | None:
    """Says what is wrong with it, or with the parts that one tree needs. It reads every byte."""
    found = files.find_damage(self.path, [_RECORD, "arrays/_", f"arrays/{tree}"] if tree else [""])
    return found or (None if self.record else f"{_RECORD} cannot be read")

  def load(self, abstract: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """Reads the named trees, with the shardings of `abstract`."""
    from rl_lm.checkpoints import arrays  # Orbax takes seconds to import.

    try:
      return arrays.load(self.path / "arrays", abstract)
    except (ValueError, KeyError, OSError) as error:
      if not self.path.exists():
        raise UserError(f"The training run has just pruned {self.path}. Try again.") from None
      raise UserError(
        f"{self.path} does not fit this model and optimizer. Use the ones that it was saved "
        f"with. Orbax says: {str(error)[:400]}"
      ) from error


class CheckpointStore:
  """The folder `checkpoints/`. A checkpoint gets its step as its name only when it is complete."""

  def __init__(self, folder: Path) -> None:
    self._folder = folder
    self._sound: Checkpoint | None = None  # Spares reading it all a second time.

  def steps(self, stage: str) -> list[int]:
    """Returns the stage's saved steps, oldest first."""
    return sorted(int(checkpoint.path.name) for checkpoint in self.all(stage))

  def all(self, stage: str = "*") -> list[Checkpoint]:
    """Returns the checkpoints of one stage or of all, sound or not."""
    paths = sorted(self._folder.glob(f"{stage}/*"))
    return [Checkpoint(path) for path in paths if path.name.isdecimal() and path.is_dir()]

  def newest(self, among: Sequence[Checkpoint], tree: str = "") -> Checkpoint:
    """Returns the newest in which `tree`, or else everything, is sound. Warns of any after it."""
    return self._search(among, tree)[0]

  def recover(self, stage: str = "*") -> Checkpoint:
    """Returns the newest sound checkpoint, and frees the names of the damaged ones after it."""
    sound, damaged = self._search(self.all(stage))
    for path in damaged:
      with files.writing(path):
        kept = path.rename(files.unused(path.parent, f"{path.name}.damaged-{{}}"))
      logging.warning("The damaged checkpoint is kept as %s.", kept)
    self._sound = sound
    return sound

  def clear_unfinished(self) -> None:
    """Removes what an interrupted save or pruning left."""
    _WRITER.submit(int).result()  # In a notebook, an interrupted run may still be writing.
    for pattern in ("*/[0-9]*.partial", "*/[0-9]*.deleted"):
      for path in self._folder.glob(pattern):
        shutil.rmtree(path, ignore_errors=True)

  def save(
    self,
    stage: str,
    trees: Mapping[str, PyTree],
    record: Mapping[str, Any],
    keep: int,
    logs: Sequence[Path] = (),
  ) -> Future[None]:
    """Starts to write a checkpoint. Until that ends, the arrays must not be donated.

    Args:
      stage: Its folder.
      trees: The arrays, by name.
      record: JSON values, with the `step`, and under `best` the `step` that is never pruned.
      keep: How many of the stage's newest checkpoints are left, once this one is on the disk.
      logs: Files that must reach the disk first.
    """
    from rl_lm.checkpoints import arrays

    path = self._folder / stage / str(record["step"])

    def write() -> None:
      with files.new_folder(path) as folder:
        files.sync(*logs)
        arrays.save(folder / "arrays", trees)
        (folder / _RECORD).write_text(json.dumps({"format": FORMAT_VERSION, **record}))
        files.write_checksums(folder)
      self.prune(stage, keep, record["best"]["step"])

    return _WRITER.submit(write)

  def prune(self, stage: str, keep: int, best: int | None) -> None:
    """Deletes all but the stage's newest `keep` checkpoints and that of step `best`."""
    folder = self._folder / stage
    with files.writing(folder):
      for old in set(self.steps(stage)[:-keep]) - {best}:
        # Renamed first, so that a kill cannot leave half a checkpoint under a step's name.
        shutil.rmtree((folder / str(old)).rename(folder / f"{old}.deleted"))

  def _search(self, among: Sequence[Checkpoint], tree: str = "") -> tuple[Checkpoint, list[Path]]:
    def age(checkpoint: Checkpoint) -> tuple[float, int]:
      return checkpoint.record.get("stage_number", math.inf), int(checkpoint.path.name)

    damaged: dict[Path, str] = {}
    for checkpoint in sorted(among, key=age, reverse=True):
      if checkpoint != self._sound and (damage := checkpoint.damage(tree)):
        damaged[checkpoint.path] = f"The checkpoint {checkpoint.path} is damaged: {damage}."
        continue
      for report in damaged.values():
        logging.warning("%s Falling back to %s.", report, checkpoint.name)
      return checkpoint, list(damaged)
    raise UserError(
      f"{' '.join(damaged.values())} There is no other to fall back to, and nothing was changed. "
      "Restore it from a copy, or choose a new workdir."
    )
