"""Starts one run from another's supervised stage, as if it had trained that stage itself."""

import json
import os
import shutil
from pathlib import Path

from ml_collections import ConfigDict

from rl_lm.checkpoints import bucket, files, sharing
from rl_lm.checkpoints.guards import WARM_START
from rl_lm.config import flatten

_PARTS = ("checkpoints/model_card", "checkpoints/supervised", "supervised")


def describe_warm_start(config: ConfigDict) -> str:
  """Returns the same text for configs whose supervised stages are the same."""
  row_options = f"{config.data.row_function.rpartition(':')[2]}."
  values = {
    key: value
    for key, value in flatten(config)
    if key.startswith((*WARM_START, "data.", row_options))
    and key not in ("data.eval", "data.validation")
  }
  return json.dumps(values, sort_keys=True)


@sharing.by_first
def copy_warm_start(source: Path, target: Path) -> None:
  """Makes `target` a workdir that stopped after that stage, unless it exists or there is none."""
  if bucket.holds(target):
    bucket.discard_torn(target.parent, target.name)
  if target.exists() or not all((source / part).exists() for part in _PARTS):
    return
  with files.new_folder(target) as folder:
    for part in _PARTS:
      copy = _link if part.startswith("checkpoints") else shutil.copyfile
      shutil.copytree(bucket.local_copy(source / part), folder / part, copy_function=copy)
    (folder / "checkpoints/run.json").write_bytes((source / "checkpoints/run.json").read_bytes())


def _link(source: str, target: str) -> None:
  """A checkpoint's files never change, so the runs can share their space."""
  try:
    os.link(source, target)
  except OSError:
    shutil.copyfile(source, target)
