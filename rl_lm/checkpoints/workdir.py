"""Where a run keeps its files. docs/workdir.md describes them."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rl_lm.config import flatten, load_config
from rl_lm.errors import UserError

# These leave the weights and the test results as they are, so a resume may change them.
_FREE_KEYS = ("rl.steps", "checkpoint.", "mesh.", "log.", "export.", "eval.every")


class Workdir:
  """The paths of one run."""

  def __init__(self, path: str | Path) -> None:
    if "://" in str(path):
      raise UserError(f"The workdir {path} must be a local folder.")
    self.path = Path(path).expanduser().absolute()
    self.config = self.path / "config.json"
    self.checkpoints = self.path / "checkpoints"
    self.model_card = self.checkpoints / "model_card"
    self.evaluations = self.path / "evaluations"
    self.eval = self.path / "eval.json"
    self.tensorboard = self.path / "tensorboard"
    self.hf = self.path / "hf"

  def started_stages(self) -> set[str]:
    """Returns the names of the stages that have saved a step."""
    return {path.parent.name for path in self.checkpoints.glob("*/*") if path.name.isdigit()}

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

  def check_can_train(self, config: ConfigDict) -> None:
    """Refuses a folder that holds another run, or files that training would overwrite."""
    if self.config.exists():
      if "rl" not in json.loads(self.config.read_text()):
        raise UserError(f"{self.config} is not a run's config. Choose a new workdir.")
    elif taken := [
      p for p in (self.hf, self.checkpoints, *self.path.glob("metrics.jsonl")) if p.exists()
    ]:
      raise UserError(f"Training would overwrite {taken[0]}. Choose a new workdir.")
    if not self.has_checkpoint:
      return
    saved = dict(flatten(load_config(self.config)))
    changes = [
      f"{key} was {saved.get(key)!r} and is now {value!r}"
      for key, value in flatten(config)
      if json.dumps(value) != json.dumps(saved.get(key)) and not key.startswith(_FREE_KEYS)
    ]
    if changes:
      raise UserError(
        f"{self.path} holds a run with another config: {'; '.join(changes)}. "
        "Resume with the same config, or choose a new workdir."
      )
    done = [int(path.name) for path in self.checkpoints.glob("rl/*") if path.name.isdigit()]
    if max(done, default=0) > config.rl.steps:
      raise UserError(
        f"rl.steps is {config.rl.steps}, but {self.path} has reached step {max(done)}. "
        "Raise it, or choose a new workdir."
      )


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
