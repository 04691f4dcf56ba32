"""`--mode=merge`, and `rl_lm.merge`."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging

from rl_lm import signals
from rl_lm.checkpoints import bucket, files
from rl_lm.checkpoints.export import weights_size
from rl_lm.checkpoints.lock import locked
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands.merge_inputs import Inputs, input_names, open_inputs
from rl_lm.errors import UserError, choose
from rl_lm.merging.methods import make_merger
from rl_lm.merging.tensors import Merger, Plan, Tensor
from rl_lm.model.card import copy_tokenizer, write_config
from rl_lm.model.tensor_files import write_model
from rl_lm.model.weights import DTYPES

_RECORD = "merge.json"


def merge(
  base: str | Path,
  experts: Sequence[str | Path],
  workdir: str | Path,
  method: str = "iso",
  *,
  dtype: str = "float32",
  **options: Any,
) -> dict[str, Any]:
  """Merges experts into `workdir/hf`, a tensor at a time, and returns its `merge.json`.

  Args:
    base: A hub id, a Hugging Face folder, a workdir, or a workdir's `checkpoints/STAGE/STEP`.
    experts: The same for each model that was tuned from it.
    workdir: An earlier merge in it moves to `exports/`, once this one is complete.
    method: A key of `rl_lm.merging.METHODS`.
    dtype: `float32` or `bfloat16`.
    **options: The method's. docs/merging.md lists them.

  Raises:
    UserError: For a bad option, an expert that doesn't fit, or a workdir that is not free.
    RunError: If a file cannot be written.
  """
  names = input_names(base, experts)
  with as_user_error():
    merger = make_merger(method, options)
  choose("dtype", dtype, DTYPES)
  folder = Workdir(workdir)
  with signals.handled(), locked(folder.path):
    check_can_write(folder, names)
    with open_inputs(names, folder) as inputs:
      record = write_merged(folder, inputs, method, merger, dtype)
  print(f"The merged model is in {folder.hf}, and {_RECORD} there says how it was made.")
  return record


@contextlib.contextmanager
def as_user_error() -> Iterator[None]:
  """The pure packages refuse an option with a plain `ValueError`."""
  try:
    yield
  except ValueError as error:
    raise UserError(str(error)) from None


def check_can_write(workdir: Workdir, names: Sequence[str]) -> None:
  """Checks that writing `hf/` harms neither an input, nor a run, nor someone else's model."""
  if workdir.identity.exists():
    raise UserError(f"{workdir.path} holds a training run, which owns hf/. Choose a new workdir.")
  for place in (workdir.path, *workdir.path.parents):
    if place.name in ("hf", "checkpoints") and Workdir(place.parent).identity.exists():
      raise UserError(f"A training run replaces what is in {place}. Choose a workdir outside it.")
  for name in names:
    if bucket.holds(name) or os.path.exists(os.path.expanduser(name)):
      top = os.path.relpath(_real(name), _real(workdir.path)).partition(os.sep)[0]
      if top in (".", "hf", "hf.partial"):
        raise UserError(f"The input {name} lies where the result would go. Choose a new workdir.")
  if bucket.holds(workdir.path):
    with files.writing(workdir.hf):
      bucket.discard_torn(workdir.path, workdir.hf.name)
  if workdir.hf.exists() and not (workdir.hf / _RECORD).exists():
    raise UserError(f"The result would overwrite {workdir.hf}. Move it, or choose a new workdir.")


def write_merged(
  workdir: Workdir, inputs: Inputs, method: str, merger: Merger, dtype: str
) -> dict[str, Any]:
  """Writes `hf/`, unless it holds this very merge. Returns its record."""
  base, *experts = inputs.described()
  options = json.loads(json.dumps(dataclasses.asdict(merger), default=float))  # Even NumPy's.
  asked = {"method": method, "options": options, "dtype": dtype, "base": base, "experts": experts}
  old = files.read_json(workdir.hf / _RECORD) if workdir.hf.exists() else {}
  if old and old == old | asked | {"bytes": weights_size(workdir.hf)}:
    return old
  plan = merger.plan(inputs.read)
  with files.new_folder(workdir.hf, files.unused(workdir.exports, "merge-{}")) as folder:
    write_config(folder, inputs.sources[0].config, dtype)
    if not inputs.tokenizer:
      logging.warning("None of the models has a tokenizer, so %s has none.", workdir.hf)
    copy_tokenizer(inputs.tokenizer or inputs.sources[0].card, folder)
    with contextlib.closing(inputs.read("writing")) as tensors:
      write_model(folder, inputs.shapes, DTYPES[dtype], _merged(tensors, plan, DTYPES[dtype]))
      next(tensors, None)  # Completes the bar.
    record = asked | plan.found | {"bytes": weights_size(folder)}
    files.write_json(folder / _RECORD, record)
  if old:
    print(f"The earlier merge has moved to {workdir.exports}.")
  return record


def _merged(tensors: Iterable[Tensor], plan: Plan, dtype: Any) -> Iterator[np.ndarray]:
  def merge_one(tensor: Tensor) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
      merged = plan.merge(tensor).astype(dtype, copy=False)
    if not np.isfinite(merged).all():
      raise UserError(f"The result overflows in {tensor.name}. Check the options.")
    return merged

  return map(merge_one, tensors)  # Unlike a loop, this keeps no tensor while it reads the next.


def _real(path: str | Path) -> str:
  return f"/{path}" if bucket.holds(path) else os.path.realpath(os.path.expanduser(path))
