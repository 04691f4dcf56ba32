"""Where a run keeps its files. docs/workdir.md describes them."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from rl_lm.checkpoints import bucket, files, sharing
from rl_lm.checkpoints.checksums import find_damage, write_checksums
from rl_lm.checkpoints.lock import check_shared
from rl_lm.checkpoints.store import FORMAT_VERSION, CheckpointStore, check_format
from rl_lm.errors import UserError
from rl_lm.model.card import ModelCard


class Workdir:
  """The paths of one run, on a disk or in a bucket. Every host calls every method."""

  def __init__(self, path: str | Path) -> None:
    if not str(path):
      raise UserError("The workdir '' must be a local folder or gs://BUCKET/FOLDER.")
    self.path, *others = sharing.each(lambda: bucket.as_path(path))
    for host, other in enumerate(others, 1):
      if other != self.path:
        raise UserError(
          f"Host 0 was given the workdir {self.path}, but host {host} was given {other}. "
          "Give every host the same one, on a shared disk or in a gs:// bucket."
        )
    self.config = self.path / "config.json"
    self.checkpoints = self.path / "checkpoints"
    self.identity = self.checkpoints / "run.json"
    self.evaluations = self.path / "evaluations"
    self.eval = self.path / "eval.json"
    self.tensorboard = self.path / "tensorboard"
    self.hf = self.path / "hf"
    self.exports = self.path / "exports"
    self.store = CheckpointStore(self.checkpoints)
    self._card = self.checkpoints / "model_card"
    check_shared(self.path, self.identity)

  @property
  def has_checkpoint(self) -> bool:
    """Whether any stage has saved a step."""
    return bool(self.store.all())

  @property
  def is_before_rl(self) -> bool:
    """Whether a run has begun here, and its RL stage has no checkpoint yet."""
    return files.exists(self.identity) and not self.store.steps("rl")

  @functools.cached_property
  def model_card(self) -> Path:
    """A local folder with the model's configs and tokenizer, once there is a checkpoint."""
    return Path(bucket.local_copy(self._card))

  @sharing.by_first
  def read_identity(self) -> dict[str, Any]:
    """Returns the run's `config` and `inputs`, after checking that its model's files are sound."""
    identity = files.read_json(self.identity)
    check_format(self.identity, identity)
    if not all(isinstance(identity.get(part), dict) for part in ("config", "inputs")):
      raise UserError(f"{self.identity} is damaged. Restore it, or choose a new workdir.")
    if damage := find_damage(self._card):
      raise UserError(f"{self._card} is damaged: {damage}. Restore it from a copy.")
    return identity

  def begin(self, config: dict[str, Any], inputs: dict[str, str], card: ModelCard) -> None:
    """Readies the folder for training, which may be a resume."""
    self.store.clear_unfinished()
    if resuming := self.has_checkpoint:
      self.store.recover()
    # This comes first, as it marks the other files as a run's own.
    files.write_json(self.identity, {"format": FORMAT_VERSION, "config": config, "inputs": inputs})
    files.write_json(self.config, config)
    if not resuming:
      self._write_card(card)

  @sharing.by_first
  def write_results(self, results: dict[str, Any]) -> None:
    """Writes `eval.json`. An earlier one that differs moves to `evaluations/`."""
    if self.eval.exists() and (old := self.eval.read_bytes()) != files.as_json(results):
      files.write_bytes(files.unused(self.evaluations, "replaced-eval-{}.json"), old)
    files.write_json(self.eval, results)

  @contextlib.contextmanager
  def profile(self, stage: str) -> Iterator[None]:
    """Profiles the block, for TensorBoard."""
    target = self.tensorboard / stage
    if not bucket.holds(target):
      with jax.profiler.trace(target):
        yield
      return
    with tempfile.TemporaryDirectory(prefix="rl_lm_") as folder:
      with jax.profiler.trace(folder):
        yield
      with files.writing(target):
        sharing.each(lambda: bucket.upload(Path(folder), target))

  @sharing.by_first
  def _write_card(self, card: ModelCard) -> None:
    if not bucket.holds(self._card):
      shutil.rmtree(self._card, ignore_errors=True)
    with files.new_folder(self._card) as folder:
      card.save(folder)
      write_checksums(folder)
