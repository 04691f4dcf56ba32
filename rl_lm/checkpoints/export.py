"""Writes a workdir's `hf/`, a folder that transformers loads."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rl_lm.checkpoints import files
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import UserError
from rl_lm.model.card import ModelCard
from rl_lm.model.weights import save_weights
from rl_lm.types import PyTree

_ORIGIN_FILE = "rl_lm.json"


def export_model(
  workdir: Workdir, card: ModelCard, params: PyTree, dtype: str, source: str
) -> None:
  """Exports `params`, which came from checkpoint or model `source`, unless that is already done.

  Another export of the run's moves to `exports/`, once the new one is complete.
  """
  origin = {"source": source, "dtype": dtype, "weights": _fingerprint(params)}
  old = read_origin(workdir)
  if old == origin | {"bytes": _size(workdir.hf)}:
    return
  if workdir.hf.exists() and not (old and workdir.has_checkpoint):
    raise UserError(f"The export would overwrite {workdir.hf}. Move it, or choose a new workdir.")
  name = f"{old.get('source')}-{old.get('dtype')}-{{}}".replace("/", "-")
  with files.new_folder(workdir.hf, old_goes_to=files.unused(workdir.exports, name)) as folder:
    card.save(folder, dtype)
    if workdir.has_checkpoint:  # Or the files of a resumed run, which reloads them, would differ.
      for path in workdir.model_card.glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)
    save_weights(folder, params, dtype)
    files.write_json(folder / _ORIGIN_FILE, origin | {"bytes": _size(folder)})


def read_origin(workdir: Workdir) -> dict[str, Any]:
  """Returns what `hf/` was exported from, or nothing if it is absent or someone else's."""
  try:
    return dict(json.loads((workdir.hf / _ORIGIN_FILE).read_bytes()))
  except (OSError, ValueError, TypeError):
    return {}


def _fingerprint(params: PyTree) -> str:
  """A step that runs again after a fall-back may give other weights under the same name."""
  digest = hashlib.sha256()
  for leaf in jax.tree.leaves(params):
    digest.update(np.ascontiguousarray(leaf).data)
  return digest.hexdigest()[:16]


def _size(folder: Path) -> int:
  return sum(path.stat().st_size for path in folder.glob("*.safetensors"))
