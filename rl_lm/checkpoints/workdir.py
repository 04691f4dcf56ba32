"""Where a run keeps its files. docs/workdir.md describes them."""

import shutil
from pathlib import Path
from typing import Any

from rl_lm.checkpoints import files
from rl_lm.checkpoints.store import FORMAT_VERSION, CheckpointStore, check_format
from rl_lm.errors import UserError
from rl_lm.model.card import ModelCard


class Workdir:
  """The paths of one run."""

  def __init__(self, path: str | Path) -> None:
    if "://" in str(path) or not str(path):
      raise UserError(f"The workdir {str(path)!r} must be a local folder.")
    self.path = Path(path).expanduser().absolute()
    self.config = self.path / "config.json"
    self.checkpoints = self.path / "checkpoints"
    self.model_card = self.checkpoints / "model_card"
    self.identity = self.checkpoints / "run.json"
    self.evaluations = self.path / "evaluations"
    self.eval = self.path / "eval.json"
    self.tensorboard = self.path / "tensorboard"
    self.hf = self.path / "hf"
    self.exports = self.path / "exports"
    self.store = CheckpointStore(self.checkpoints)

  @property
  def has_checkpoint(self) -> bool:
    """Whether any stage has saved a step."""
    return bool(self.store.all())

  def read_identity(self) -> dict[str, Any]:
    """Returns the run's `config` and `inputs`, after checking that its model's files are sound."""
    identity = files.read_json(self.identity)
    check_format(self.identity, identity)
    if not all(isinstance(identity.get(part), dict) for part in ("config", "inputs")):
      raise UserError(f"{self.identity} is damaged. Restore it, or choose a new workdir.")
    if damage := files.find_damage(self.model_card):
      raise UserError(f"{self.model_card} is damaged: {damage}. Restore it from a copy.")
    return identity

  def begin(self, config: dict[str, Any], inputs: dict[str, str], card: ModelCard) -> None:
    """Readies the folder for training, which may be a resume."""
    self.store.clear_unfinished()
    if self.has_checkpoint:
      self.store.recover()
    # This comes first, as it marks the other files as a run's own.
    files.write_json(self.identity, {"format": FORMAT_VERSION, "config": config, "inputs": inputs})
    files.write_json(self.config, config)
    if not self.has_checkpoint:
      shutil.rmtree(self.model_card, ignore_errors=True)
      with files.new_folder(self.model_card) as folder:
        card.save(folder)
        files.write_checksums(folder)

  def write_results(self, results: dict[str, Any]) -> None:
    """Writes `eval.json`. An earlier one that differs moves to `evaluations/`."""
    if self.eval.exists() and (old := self.eval.read_bytes()) != files.as_json(results):
      files.write_bytes(files.unused(self.evaluations, "replaced-eval-{}.json"), old)
    files.write_json(self.eval, results)
