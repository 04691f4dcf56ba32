"""Finds the weights that `--base` or one of `--experts` names."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rl_lm.checkpoints import bucket, files
from rl_lm.checkpoints.export import holds_exactly
from rl_lm.checkpoints.store import Checkpoint
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import UserError
from rl_lm.model.architecture import Architecture, read_architecture
from rl_lm.model.card import read_config
from rl_lm.model.decoder import Decoder
from rl_lm.model.lora import choose_lora
from rl_lm.model.senses import Senses, has_vision
from rl_lm.model.tensor_files import has_weights
from rl_lm.model.weights import save_by_module
from rl_lm.types import PyTree

_POLICY = "policy.params"


@dataclasses.dataclass(frozen=True)
class Source:
  """A model, of which only the small files have been read.

  Attributes:
    name: As the user gave it.
    card: The local folder with its config and tokenizer.
    weights: The folder or hub id of its safetensors, or a checkpoint that must be unpacked.
    step: For a training run, which checkpoint it is, such as `rl/50`.
  """

  name: str
  card: Path
  config: dict[str, Any]
  arch: Architecture
  weights: str | Path | Checkpoint
  step: str | None = None

  @property
  def abstract(self) -> PyTree:
    """The shapes of its weights."""
    return _abstract(self.arch)

  def safetensors(self, scratch: Path) -> str | Path:
    """Returns where its safetensors are. A checkpoint's are first written into `scratch`."""
    if not isinstance(checkpoint := self.weights, Checkpoint):
      return checkpoint
    on_host = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), self.abstract)
    with files.writing(scratch):
      save_by_module(scratch, on_host, lambda part: checkpoint.load({_POLICY: part})[_POLICY])
    return scratch


def find_source(name: str) -> Source:
  """Reads a hub id, a model's folder, a workdir, or a workdir's `checkpoints/STAGE/STEP`."""
  if not bucket.holds(name) and not os.path.isdir(os.path.expanduser(name)):
    return _from_safetensors(name, name)
  path = bucket.as_path(name) if bucket.holds(name) else Path(name).expanduser().resolve()
  if path.parent.parent.name == "checkpoints" and (path.parent.parent / "run.json").exists():
    workdir = Workdir(path.parent.parent.parent)
    if Checkpoint(path) not in workdir.store.all():
      raise UserError(f"{name} is not a complete checkpoint. Name another, or its workdir.")
    return _from_run(name, workdir, [Checkpoint(path)])
  if not has_weights(path):
    if (workdir := Workdir(path)).identity.exists() and workdir.has_checkpoint:
      return _from_run(name, workdir, workdir.store.of_the_model())
    if (workdir.hf / "config.json").exists():
      path = workdir.hf
    elif workdir.identity.exists():
      raise UserError(f"The run in {name} has no checkpoint yet. Let it train, and try again.")
  return _from_safetensors(name, bucket.local_copy(path))


def _from_safetensors(name: str, place: str | Path) -> Source:
  try:
    card, config = read_config(place)
  except UserError as error:
    raise UserError(str(error).replace("model.name", "--base and --experts")) from None
  if has_vision(config) or Senses.read(config).projectors:
    raise UserError(f"{name} reads images or sound, and only models of text can be merged.")
  try:
    return Source(name, card, config, read_architecture(config), place)
  except UserError as error:
    raise UserError(f"{name}: {error}") from None


def _from_run(name: str, workdir: Workdir, among: list[Checkpoint]) -> Source:
  model = workdir.read_identity()["config"]["model"]
  checkpoint = workdir.store.newest(among, _POLICY)
  source = dataclasses.replace(_from_safetensors(name, workdir.model_card), step=checkpoint.name)
  if holds_exactly(workdir, checkpoint.name):
    return dataclasses.replace(source, weights=bucket.local_copy(workdir.hf))
  arch = source.arch
  if "lora" in model:
    arch = dataclasses.replace(arch, lora=choose_lora(arch.projections, **model["lora"]))
  return dataclasses.replace(source, arch=arch, weights=checkpoint)


@functools.lru_cache(maxsize=4)
def _abstract(arch: Architecture) -> PyTree:
  return Decoder(arch).abstract_params()
