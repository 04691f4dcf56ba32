"""Reads and writes the decoder's weights as Hugging Face safetensors."""

import json
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from rl_lm.errors import UserError
from rl_lm.model.card import fetch, read_json
from rl_lm.types import PyTree

DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OUTER_MODULES = {"embed": "model.embed_tokens", "norm": "model.norm", "lm_head": "lm_head"}


def load_weights(name: str | Path, abstract: PyTree) -> PyTree:
  """Loads a folder or hub id as float32, with the shapes and shardings of `abstract`."""
  files = _files_by_tensor(fetch(name, [_SINGLE, _INDEX, "model-*.safetensors"]))

  def load(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.Array:
    weight = np.empty(leaf.shape, np.float32)
    for tensor, view in _tensors(path, weight):
      if tensor not in files:
        raise UserError(f"The weights of {name} lack {tensor}, which its config.json calls for.")
      stored = _read(files[tensor], tensor)
      if stored.shape != view.shape:
        raise UserError(
          f"{tensor} of {name} has shape {stored.shape}, but its config.json means {view.shape}."
        )
      view[...] = stored
    return jax.block_until_ready(jax.device_put(weight, leaf.sharding))

  if "lm_head" not in abstract and "lm_head.weight" in files:
    pair = (
      _read(files[t], t) for t in ("lm_head.weight", "model.embed_tokens.weight") if t in files
    )
    if not np.array_equal(next(pair), next(pair, [])):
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


def _files_by_tensor(folder: Path) -> dict[str, Path]:
  if (folder / _SINGLE).is_file():
    with _open(folder / _SINGLE) as file:
      return dict.fromkeys(file.keys(), folder / _SINGLE)
  if (folder / _INDEX).is_file():
    return {name: folder / file for name, file in read_json(folder / _INDEX)["weight_map"].items()}
  raise UserError(
    f"{folder} has no {_SINGLE}. Pickled .bin weights are never loaded: save them as safetensors."
  )


def _open(path: Path) -> safetensors.safe_open:
  try:
    return safetensors.safe_open(path, framework="numpy")
  except (safetensors.SafetensorError, OSError) as error:
    raise UserError(f"{path} is missing or damaged ({error}). Fetch it again.") from None


def _read(path: Path, tensor: str) -> np.ndarray:
  with _open(path) as file:
    return file.get_tensor(tensor)
