"""Writes a workdir's `hf/`, a folder that transformers loads."""

import json

from rl_lm.checkpoints.workdir import Workdir, replacing_folder, write_json
from rl_lm.errors import UserError
from rl_lm.model.card import ModelCard
from rl_lm.model.weights import save_weights
from rl_lm.types import PyTree

_ORIGIN_FILE = "rl_lm.json"


def export_model(
  workdir: Workdir, card: ModelCard, params: PyTree, dtype: str, source: str
) -> None:
  """Exports `params`, which came from checkpoint or model `source`, unless that is already done."""
  origin, note = {"source": source, "dtype": dtype}, workdir.hf / _ORIGIN_FILE
  if note.exists() and json.loads(note.read_text()) == origin:
    return
  if workdir.hf.exists() and not (note.exists() and workdir.has_checkpoint):
    raise UserError(f"The export would overwrite {workdir.hf}. Move it, or choose a new workdir.")
  with replacing_folder(workdir.hf) as folder:
    card.save(folder, dtype)
    save_weights(folder, params, dtype)
    write_json(folder / _ORIGIN_FILE, origin)
