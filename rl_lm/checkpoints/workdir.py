"""Where a run keeps its files. docs/workdir.md describes them."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_lm.checkpoints.store import CheckpointStore
from rl_lm.errors import UserError


class Workdir:
  """The paths of one run."""

  def __init__(self, path: str | Path) -> None:
    if "://" in str(path):
      raise UserError(f"The workdir {path} must be a local folder.")
    self.path = Path(path).expanduser().absolute()
    self.config = self.path / "config.json"
    self.checkpoints = self.path / "checkpoints"
    self.model_card = self.checkpoints / "model_card"
    self.inputs = self.checkpoints / "inputs.json"
    self.evaluations = self.path / "evaluations"
    self.eval = self.path / "eval.json"
    self.tensorboard = self.path / "tensorboard"
    self.hf = self.path / "hf"

  def saved_steps(self, stage: str) -> list[int]:
    """Returns the steps at which a stage has a checkpoint, oldest first."""
    return CheckpointStore(self.checkpoints / stage).steps()

  def started_stages(self) -> list[str]:
    """Returns the names of the stages that have a checkpoint."""
    return [path.name for path in self.checkpoints.glob("*") if self.saved_steps(path.name)]

  @property
  def has_checkpoint(self) -> bool:
    """Whether any stage has saved a step."""
    return bool(self.started_stages())

  def create(self) -> None:
    """Makes the folder if it is not there."""
    try:
      self.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
      raise UserError(f"Cannot create the workdir {self.path}: {error.strerror}.") from None


def write_json(path: Path, value: Any) -> None:
  """Replaces `path` in one step, so that a kill leaves the old file or the new one."""
  path.parent.mkdir(parents=True, exist_ok=True)
  partial = path.with_name(f"{path.name}.partial")
  partial.write_text(json.dumps(value, indent=2) + "\n")
  partial.replace(path)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
  """Gives an empty folder that takes the place of `path` once it is complete."""
  partial, old = path.with_name(f"{path.name}.partial"), path.with_name(f"{path.name}.replaced")
  for leftover in (partial, old):
    shutil.rmtree(leftover, ignore_errors=True)
  partial.mkdir(parents=True)
  yield partial
  if path.exists():
    path.rename(old)
  partial.rename(path)
  shutil.rmtree(old, ignore_errors=True)
