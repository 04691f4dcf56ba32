"""Writes a workdir's `hf/`, a folder that transformers loads."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rl_lm import hosts
from rl_lm.checkpoints import bucket, files, sharing
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import UserError
from rl_lm.model.card import ModelCard
from rl_lm.model.classifier import as_classifier
from rl_lm.model.weights import save_weights
from rl_lm.types import PyTree

_ORIGIN_FILE = "rl_lm.json"


def export_model(
  workdir: Workdir, card: ModelCard, params: PyTree, dtype: str, source: str, heads: PyTree = None
) -> None:
  """Exports `params`, which came from checkpoint or model `source`, unless that is already done.

  Another export of the run's moves to `exports/`, once the new one is complete. Of `heads`, only
  a reward model's `score` is exported: it makes the model a sequence classifier.
  """
  card, params, origin = _described(card, params, heads, dtype, source)
  if not _is_done(workdir, origin):
    _export(workdir.hf, workdir, card, params, origin)


def export_to(
  target: Path, workdir: Workdir, card: ModelCard, params: PyTree, source: str, heads: PyTree = None
) -> None:
  """Exports another of the run's models, in float32, to a folder of its own."""
  _export(target, workdir, *_described(card, params, heads, "float32", source))


@sharing.by_first
def is_exported(target: Path) -> bool:
  """Whether `export_to` has finished there, and its weights are still whole."""
  if bucket.holds(target):
    with files.writing(target):
      bucket.discard_torn(target.parent, target.name)
  origin = _origin_of(target)
  return bool(origin) and origin.get("bytes") == weights_size(target)


def _described(
  card: ModelCard, params: PyTree, heads: PyTree, dtype: str, source: str
) -> tuple[ModelCard, PyTree, dict[str, Any]]:
  if isinstance(heads, dict) and heads.keys() == {"score"}:
    card, params = as_classifier(card, params, heads["score"])
  return card, params, {"source": source, "dtype": dtype, "weights": fingerprint(params)}


def _export(
  target: Path, workdir: Workdir, card: ModelCard, params: PyTree, origin: dict[str, Any]
) -> None:
  failures: list[OSError] = []

  def report() -> None:
    if failures:
      with files.writing(target):
        raise failures[0]

  with sharing.held_by_first(_new_export(target, workdir, card, origin)) as folder:
    try:
      own = folder if hosts.is_first() else None
      save_weights(own, params, origin["dtype"], vision=card.vision)
    except OSError as error:  # Only after this one are the other hosts sure to be done too.
      failures.append(error)
    sharing.first(report)


@sharing.by_first
def read_origin(workdir: Workdir) -> dict[str, Any]:
  """Returns what `hf/` was exported from, or nothing if it is absent or someone else's."""
  return _origin_of(workdir.hf)


def _origin_of(folder: Path) -> dict[str, Any]:
  try:
    return dict(json.loads((folder / _ORIGIN_FILE).read_bytes()))
  except (OSError, ValueError, TypeError):
    return {}


def holds_exactly(workdir: Workdir, source: str) -> bool:
  """Whether `hf/` is a whole export of the checkpoint `source`, with no rounding."""
  origin = read_origin(workdir)
  wanted = {"source": source, "dtype": "float32"}
  return bool(origin) and origin == origin | wanted | {"bytes": weights_size(workdir.hf)}


def fingerprint(params: PyTree) -> str:
  """Tells weights apart: a step that runs again after a fall-back may give others.

  Each leaf is hashed by a sum modulo 2**64, so the hosts add up their own shards in any layout.
  """
  leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(params)]
  shares = sharing.each(lambda: [_sum_of_own_shards(leaf) for leaf in leaves])
  totals = [sum(parts) % 2**64 for parts in zip(*shares, strict=True)]
  return hashlib.sha256(json.dumps(totals).encode()).hexdigest()[:16]


def _sum_of_own_shards(leaf: jax.Array) -> int:
  """Adds up each value's bits times an odd number that its place in the whole leaf decides."""
  total = 0
  for shard in leaf.addressable_shards:
    if shard.replica_id == 0:
      bits = np.asarray(shard.data).view(f"u{leaf.dtype.itemsize}")
      for axis in reversed(range(leaf.ndim)):
        factors = np.random.PCG64(axis).random_raw(leaf.shape[axis]) | np.uint64(1)
        bits = np.einsum("...i,i", bits, factors[shard.index[axis]])
      total += int(bits)
  return total


@sharing.by_first
def _is_done(workdir: Workdir, origin: dict[str, Any]) -> bool:
  if bucket.holds(workdir.path):
    with files.writing(workdir.hf):
      bucket.discard_torn(workdir.path, workdir.hf.name)
      bucket.discard_torn(workdir.exports, "*")
  old = read_origin(workdir)
  if old and old == origin | {"bytes": weights_size(workdir.hf)}:
    return True
  if workdir.hf.exists() and not (old and workdir.has_checkpoint):
    raise UserError(f"The export would overwrite {workdir.hf}. Move it, or choose a new workdir.")
  return False


@contextlib.contextmanager
def _new_export(
  target: Path, workdir: Workdir, card: ModelCard, origin: dict[str, Any]
) -> Iterator[Path]:
  """Writes all but the weights."""
  old = _origin_of(target)
  name = f"{old.get('source')}-{old.get('dtype')}-{{}}".replace("/", "-")
  with files.new_folder(target, old_goes_to=files.unused(workdir.exports, name)) as folder:
    card.save(folder, origin["dtype"])
    if workdir.has_checkpoint:  # Or the files of a resumed run, which reloads them, would differ.
      for path in workdir.model_card.glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)
    yield folder
    if not card.lora.rank:  # A classifier's adapters are of no use without its head.
      shutil.rmtree(folder / "adapter", ignore_errors=True)
    files.write_json(folder / _ORIGIN_FILE, origin | {"bytes": weights_size(folder)})


def weights_size(folder: Path) -> int:
  """Returns the bytes in a model's safetensors, which show whether it is still whole."""
  sizes = files.sizes(folder)
  return sum(size for name, size in sizes.items() if name.endswith(".safetensors"))
