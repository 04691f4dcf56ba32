"""A run's checkpoints: finding a sound one, writing in the background, and pruning.

Every host calls every method, and gets the same result.
"""

import contextlib
import dataclasses
import functools
import json
import math
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from absl import logging

from rl_lm import hosts
from rl_lm.checkpoints import bucket, files, sharing
from rl_lm.checkpoints.checksums import SUMS, find_damage, write_checksums
from rl_lm.errors import RunError, UserError
from rl_lm.types import PyTree

FORMAT_VERSION = 1

_RECORD, _ATTACHMENTS = "record.json", "attachments"
# TensorStore reports a failed read as a ValueError that names one of these statuses.
_UNREADABLE = re.compile("UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|DATA_LOSS|OUT_OF_RANGE")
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
  @sharing.by_first
  def record(self) -> dict[str, Any]:
    """What was saved beside the arrays, or nothing if that is damaged."""
    if find_damage(self.path, [_RECORD]) or not (self.path / _RECORD).exists():
      return {}
    record = files.read_json(self.path / _RECORD)
    check_format(self.path, record)
    return record

  def damage(self, tree: str = "") -> str | None:
    """Says what is wrong with it, or with the parts that one tree needs. It reads every byte."""
    found = find_damage(self.path, [_RECORD, "arrays/_", f"arrays/{tree}"] if tree else [""])
    return found or (None if self.record else f"{_RECORD} cannot be read")

  def load(self, abstract: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """Reads the named trees, with the shardings of `abstract`."""
    trees: dict[str, PyTree] = {}
    sharing.each(lambda: trees.update(self._load(abstract)))
    return trees

  def attachment(self, name: str) -> bytes:
    """Returns a file that was saved with it. Each host reads it for itself."""
    path, found = self.path / _ATTACHMENTS / name, []

    def read() -> None:
      try:
        found.append(path.read_bytes())
      except FileNotFoundError:
        raise UserError(f"{self.path} was saved without {_ATTACHMENTS}/{name}.") from None

    sharing.each(read)
    return found[0]

  def _load(self, abstract: Mapping[str, PyTree]) -> dict[str, PyTree]:
    from rl_lm.checkpoints import arrays  # Orbax takes seconds to import.

    try:
      return arrays.load(self.path / "arrays", abstract)
    except (ValueError, KeyError, OSError) as error:
      if not self.path.exists():
        raise UserError(f"The training run has just pruned {self.path}. Try again.") from None
      cause: BaseException = error
      while cause.__cause__:  # Orbax reports any failure as an "incompatible handler".
        cause = cause.__cause__
      if _UNREADABLE.search(str(cause)):
        raise RunError(f"Cannot read {self.path}: {str(cause)[:400]}\nTry again.") from error
      raise UserError(
        f"{self.path} does not fit this model and optimizer. Use the ones that it was saved "
        f"with. Orbax says: {str(cause)[:400]}"
      ) from error


class CheckpointStore:
  """The folder `checkpoints/`.

  On a disk, a checkpoint gets its step as its name only when it is complete. In a bucket it is
  written under that name, and counts only while it has its checksums: they come last and go first.
  """

  def __init__(self, folder: Path) -> None:
    self._folder, self._in_bucket = folder, bucket.holds(folder)
    self._sound: Checkpoint | None = None  # Spares reading it all a second time.

  def steps(self, stage: str) -> list[int]:
    """Returns the stage's saved steps, oldest first."""
    return sorted(int(checkpoint.path.name) for checkpoint in self.all(stage))

  @sharing.by_first
  def all(self, stage: str = "*") -> list[Checkpoint]:
    """Returns the checkpoints of one stage or of all, sound or not."""
    if self._in_bucket:
      paths = [sums.parent for sums in self._folder.glob(f"{stage}/*/{SUMS}")]
    else:
      paths = [path for path in self._folder.glob(f"{stage}/*") if path.is_dir()]
    return [Checkpoint(path) for path in sorted(paths) if path.name.isdecimal()]

  def of_the_model(self) -> list[Checkpoint]:
    """Returns all but a small agent's, which hold no language model. There must be some."""
    found = [c for c in self.all() if c.record.get("models") != ["agent"]]
    if not found:
      raise UserError(
        f"{self._folder} holds only an agent: that run has not trained its language model. Name "
        "the model itself in place of the workdir."
      )
    return found

  def newest(self, among: Sequence[Checkpoint], tree: str = "") -> Checkpoint:
    """Returns the newest in which `tree`, or else everything, is sound. Warns of any after it."""
    return self._search(among, tree)[0]

  def recover(self, stage: str = "*") -> Checkpoint:
    """Returns the newest sound checkpoint, and frees the names of the damaged ones after it."""
    sound, damaged = self._search(self.all(stage))
    for path in damaged:
      self._set_aside(path)
    self._sound = sound
    return sound

  def clear_unfinished(self) -> None:
    """Removes what an interrupted save or pruning left."""
    _WRITER.submit(int).result()  # In a notebook, an interrupted run may still be writing.
    sharing.first(self._remove_unfinished)

  def save(
    self,
    stage: str,
    trees: Mapping[str, PyTree],
    record: Mapping[str, Any],
    keep: int,
    sync_logs: Callable[[], object] = lambda: None,
    attachments: Mapping[str, bytes] = {},
  ) -> Future[None]:
    """Starts to write a checkpoint. Until that ends, the arrays must not be donated.

    Args:
      stage: Its folder.
      trees: The arrays, by name.
      record: JSON values, with the `step`, and under `best` the `step` that is never pruned.
      keep: How many of the stage's newest checkpoints are left, once this one is on the disk.
      sync_logs: Makes the logs durable, which must come first. The first host calls it.
      attachments: Other files to keep in it, by name. The first host's are written.
    """
    from rl_lm.checkpoints import arrays

    path = self._folder / stage / str(record["step"])

    @sharing.by_first
    def write_others(folder: Path) -> None:
      for name, content in attachments.items():
        files.write_bytes(folder / _ATTACHMENTS / name, content)
      files.write_bytes(folder / _RECORD, json.dumps({"format": FORMAT_VERSION, **record}).encode())

    def write() -> None:
      new = contextlib.nullcontext(path) if self._in_bucket else files.new_folder(path)
      with files.writing(path), sharing.held_by_first(new) as folder:
        sharing.first(sync_logs)
        arrays.save(folder / "arrays", trees)
        write_others(folder)
        write_checksums(folder)
      self.prune(stage, keep, record["best"]["step"])

    return _WRITER.submit(write)

  @sharing.by_first
  def prune(self, stage: str, keep: int, best: int | None) -> None:
    """Deletes all but the stage's newest `keep` checkpoints and that of step `best`."""
    folder = self._folder / stage
    with files.writing(folder):
      for old in set(self.steps(stage)[:-keep]) - {best}:
        self._delete(folder / str(old))

  def _delete(self, path: Path) -> None:
    """First makes it cease to count, so that a kill cannot leave half a checkpoint."""
    if self._in_bucket:
      bucket.remove(path / SUMS)
      bucket.remove(path)
    else:
      shutil.rmtree(path.rename(path.with_name(f"{path.name}.deleted")))

  @sharing.by_first
  def _set_aside(self, path: Path) -> None:
    with files.writing(path):
      kept = files.unused(path.parent, f"{path.name}.damaged-{{}}")
      if self._in_bucket:
        bucket.copy(path, kept)
        self._delete(path)
      else:
        path.rename(kept)
    logging.warning("The damaged checkpoint is kept as %s.", kept)

  def _remove_unfinished(self) -> None:
    if self._in_bucket:
      with files.writing(self._folder):
        for path in {*self._folder.glob("*/*")} - {checkpoint.path for checkpoint in self.all()}:
          if path.name.isdecimal():
            bucket.remove(path)
      return
    for pattern in ("*/[0-9]*.partial", "*/[0-9]*.deleted"):
      for path in self._folder.glob(pattern):
        shutil.rmtree(path, ignore_errors=True)

  def _search(self, among: Sequence[Checkpoint], tree: str = "") -> tuple[Checkpoint, list[Path]]:
    def age(checkpoint: Checkpoint) -> tuple[float, int]:
      return checkpoint.record.get("stage_number", math.inf), int(checkpoint.path.name)

    damaged: dict[Path, str] = {}
    for checkpoint in sorted(among, key=age, reverse=True):
      if checkpoint != self._sound and (damage := checkpoint.damage(tree)):
        damaged[checkpoint.path] = f"The checkpoint {checkpoint.path} is damaged: {damage}."
        continue
      for report in damaged.values() if hosts.is_first() else ():
        logging.warning("%s Falling back to %s.", report, checkpoint.name)
      return checkpoint, list(damaged)
    raise UserError(
      f"{' '.join(damaged.values())} There is no other to fall back to, and nothing was changed. "
      "Restore it from a copy, or choose a new workdir."
    )
