"""Reads and writes the decoder's weights as Hugging Face safetensors."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from absl import logging

from rl_lm.errors import UserError
from rl_lm.model.hub import fetch, is_file_name, read_json
from rl_lm.types import PyTree

DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OUTER_MODULES = {"embed": "model.embed_tokens", "norm": "model.norm", "lm_head": "lm_head"}
_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


class _Stored(NamedTuple):
  """A tensor, as the header of its file describes it."""

  file: Path
  shape: tuple[int, ...]
  dtype: str


def load_weights(name: str | Path, abstract: PyTree) -> PyTree:
  """Loads a folder or hub id as float32, with the shapes and shardings of `abstract`."""
  stored = _read_headers(name)
  _check_headers(name, stored, abstract)

  def read(tensor: str) -> np.ndarray:
    with _open(stored[tensor].file) as file:
      return file.get_tensor(tensor)

  def load(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.Array:
    weight = np.empty(leaf.shape, np.float32)
    for tensor, view in _tensors(path, weight):
      view[...] = read(tensor)
      if not np.isfinite(view).all():
        raise UserError(f"{tensor} of {name} holds NaN or infinity. Use a sound copy of the model.")
    return jax.block_until_ready(jax.device_put(weight, leaf.sharding))

  tied = "lm_head" not in abstract
  if tied and _HEAD in stored and not np.array_equal(read(_HEAD), read(_EMBEDDING)):
    raise UserError(
      f"{name} says that its head and embedding are tied, but stores a different head. "
      "Set tie_word_embeddings to false in its config.json."
    )
  return jax.tree.map_with_path(load, abstract)


def save_weights(
  folder: Path, params: PyTree, dtype: str = "float32", shard_bytes: int = 4 * 2**30
) -> None:
  """Writes `params` into `folder`, as one file or as shards of about `shard_bytes`."""
  leaves = jax.tree.leaves_with_path(params)
  shards: list[list[tuple[jax.tree_util.KeyPath, jax.Array]]] = [[]]
  itemsize = np.dtype(DTYPES[dtype]).itemsize
  for path, leaf in leaves:
    if shards[-1] and itemsize * (leaf.size + sum(x.size for _, x in shards[-1])) > shard_bytes:
      shards.append([])
    shards[-1].append((path, leaf))
  weight_map: dict[str, str] = {}
  for number, shard in enumerate(shards, 1):
    file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else _SINGLE
    tensors = {
      tensor: np.ascontiguousarray(view, DTYPES[dtype])
      for path, leaf in shard
      for tensor, view in _tensors(path, np.asarray(leaf))
    }
    safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})
    weight_map |= dict.fromkeys(tensors, file)
  if len(shards) > 1:
    metadata = {"total_size": itemsize * sum(leaf.size for _, leaf in leaves)}
    (folder / _INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}))


def _tensors(path: jax.tree_util.KeyPath, leaf: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
  """Yields the Hugging Face tensors in one of our leaves, as names and views in their layout."""
  *parents, module, kind = (key.key for key in path)
  suffix = "bias" if kind == "bias" else "weight"
  if not parents:
    yield f"{_OUTER_MODULES[module]}.{suffix}", leaf
    return
  if module in ("gate_proj", "up_proj", "down_proj"):
    module = f"mlp.{module}"
  elif not module.endswith("layernorm"):
    module = f"self_attn.{module}"
  for number, layer in enumerate(leaf):
    yield f"model.layers.{number}.{module}.{suffix}", layer.T


def _weight_files(name: str | Path) -> list[Path]:
  folder = fetch(name, [_SINGLE, _INDEX])
  if (folder / _SINGLE).is_file():
    return [folder / _SINGLE]
  if not (folder / _INDEX).is_file():
    raise UserError(
      f"{name} has no {_SINGLE}. Pickled .bin weights are never loaded: save them as safetensors."
    )
  weight_map = read_json(folder / _INDEX).get("weight_map")
  if not isinstance(weight_map, dict):
    raise UserError(f"{folder / _INDEX} has no weight_map. Fetch it again.")
  for file in weight_map.values():
    if not (is_file_name(file) and file.endswith(".safetensors")):
      raise UserError(
        f"{folder / _INDEX} names {file!r}. It may name only .safetensors files in its own folder."
      )
  shards = sorted(set(weight_map.values()))
  folder = fetch(name, shards)
  return [folder / shard for shard in shards]


def _read_headers(name: str | Path) -> dict[str, _Stored]:
  """Opens every file, which shows whether it is whole, and reads no tensor."""
  stored = {}
  for path in _weight_files(name):
    with _open(path) as file:
      for tensor in file.keys():  # noqa: SIM118 (it is not a dict)
        header = file.get_slice(tensor)
        stored[tensor] = _Stored(path, tuple(header.get_shape()), header.get_dtype())
  return stored


def _check_headers(name: str | Path, stored: dict[str, _Stored], abstract: PyTree) -> None:
  shapes = {
    tensor: view.shape
    for path, leaf in jax.tree.leaves_with_path(abstract)
    for tensor, view in _tensors(path, np.broadcast_to(False, leaf.shape))
  }
  if _HEAD in stored:
    shapes.setdefault(_HEAD, shapes[_EMBEDDING])
  for tensor, shape in shapes.items():
    if tensor not in stored:
      raise UserError(f"The weights of {name} lack {tensor}, which its config.json calls for.")
    if (found := stored[tensor]).shape != shape:
      raise UserError(
        f"{tensor} of {name} has shape {found.shape}, but its config.json means {shape}."
      )
    if found.dtype not in ("F64", "F32", "F16", "BF16"):
      raise UserError(f"{tensor} of {name} is {found.dtype}. Use the model's unquantized version.")
  if unused := [t for t in stored if t not in shapes and not t.endswith("inv_freq")]:
    logging.warning(
      "%s has %d tensors that its config.json does not call for, such as %s. They are left out.",
      *(name, len(unused), unused[0]),
    )


def _open(path: Path) -> safetensors.safe_open:
  try:
    return safetensors.safe_open(path, framework="numpy")
  except (safetensors.SafetensorError, OSError) as error:
    raise UserError(f"{path} is missing or damaged ({error}). Fetch it again.") from None
