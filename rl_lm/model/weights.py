"""Reads and writes the decoder's weights as Hugging Face safetensors, never all at once."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from flax.traverse_util import flatten_dict, unflatten_dict

from rl_lm import hosts
from rl_lm.errors import UserError
from rl_lm.model import lora
from rl_lm.model.senses import TEXT_TENSORS, VISION_TENSORS
from rl_lm.model.tensor_files import SHARD_BYTES, Stored, read_headers, write_file, write_model
from rl_lm.model.tensor_names import Naming, naming_of
from rl_lm.types import PyTree

DTYPES = {"float32": jnp.float32, "bfloat16": jnp.bfloat16}

HEAD, EMBEDDINGS = "lm_head.weight", ("model.embed_tokens.weight", "transformer.wte.weight")
# Constants that older versions of transformers saved with the weights.
_BUFFERS = ("inv_freq", ".attn.bias", ".attn.masked_bias")


class _Place(NamedTuple):
  """Where a Hugging Face tensor lies in our tree.

  Attributes:
    path: The leaf's.
    at: Its layer and expert, as far as it has them. Tensors in a layer are transposed.
    shape: As Hugging Face has it.
  """

  path: tuple[str, ...]
  at: tuple[int, ...]
  shape: tuple[int, ...]


def load_weights(name: str | Path, abstract: PyTree) -> PyTree:
  """Loads a folder or hub id as float32, with the shapes and shardings of `abstract`.

  Every host calls it. Each reads only what its own devices hold, a shard of a leaf at a time.
  """
  loaded: dict[tuple[str, ...], jax.Array] = {}

  def load() -> None:
    stored = read_headers(name)
    warn_of_unused(name, check_headers(name, stored, abstract))
    for path, leaf in flatten_dict(abstract).items():
      where = leaf.sharding or jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
      shards = []
      for spans, devices in _own_shards(where, leaf.shape).items():
        shard = _read_shard(name, stored, naming_of(abstract), path, spans)
        if path[0] == "embed" and "lm_head" not in abstract:
          check_tied(name, stored, spans, shard)
        shards += jax.block_until_ready([jax.device_put(shard, device) for device in devices])
        del shard  # Before the next one is read.
      loaded[path] = jax.make_array_from_single_device_arrays(leaf.shape, where, shards)

  hosts.on_each(load)  # A bad value may lie in one host's share alone.
  return unflatten_dict(loaded)


def save_weights(
  folder: Path | None,
  params: PyTree,
  dtype: str = "float32",
  shard_bytes: int = SHARD_BYTES,
  vision: str | None = None,
) -> None:
  """Writes `params` into `folder`, as one file or as shards of about `shard_bytes`.

  Adapters are merged into their kernels, and also written alone, in float32, into `adapter/`.
  Every host calls it, with `folder=None` if it is to write nothing. One tensor is held at a time.
  `vision` names the vision-language model whose decoder this is. Its image encoder is copied.
  """
  adapters, base = lora.detach(params)
  naming = _in_text_model(naming_of(base)) if vision else naming_of(base)
  places = _places(base, naming)
  apart = _places(lora.split(adapters)[0], naming, prefix="base_model.model.")
  stored = read_headers(vision) if vision else {}
  copied = {name: found for name, found in stored.items() if name.startswith(VISION_TENSORS)}
  tensors = _gather(flatten_dict(params), [*places.values(), *apart.values()])
  try:
    if folder is not None:
      shapes = {name: found.shape for name, found in copied.items()} | _shapes(places)
      everything = itertools.chain((found.read() for found in copied.values()), tensors)
      write_model(folder, shapes, DTYPES[dtype], everything, shard_bytes)
      if apart:
        write_file(folder / "adapter/adapter_model.safetensors", _shapes(apart), "float32", tensors)
  except OSError:
    collections.deque(tensors, maxlen=0)  # The other hosts are waiting for our share of each.
    raise
  collections.deque(tensors, maxlen=0)


def save_by_module(folder: Path, abstract: PyTree, load: Callable[[PyTree], PyTree]) -> None:
  """Writes a model in float32, holding one module's layers at a time. Adapters are merged.

  `load` is given `abstract` with `...` in place of the leaves that it need not read.
  """
  leaves, places = flatten_dict(abstract), _places(lora.detach(abstract)[1], naming_of(abstract))
  places = dict(sorted(places.items(), key=lambda item: item[1]))

  def tensors() -> Iterator[np.ndarray]:
    for module, group in itertools.groupby(places.values(), lambda place: place.path[:-1]):
      wanted = {path: leaf if path[:-1] == module else ... for path, leaf in leaves.items()}
      yield from _gather(flatten_dict(load(unflatten_dict(wanted))), list(group))

  write_model(folder, _shapes(places), "float32", tensors())


def tensor_shapes(abstract: PyTree) -> dict[str, tuple[int, ...]]:
  """Returns the names and shapes that Hugging Face has for a tree's weights, adapters apart."""
  return _shapes(_places(lora.detach(abstract)[1], naming_of(abstract)))


def _in_text_model(naming: Naming) -> Naming:
  return lambda path, index: re.sub(r"^model\.", TEXT_TENSORS, naming(path, index))


def _gather(
  leaves: Mapping[tuple[str, ...], jax.Array], places: Sequence[_Place]
) -> Iterator[np.ndarray]:
  """Yields each tensor whole, in Hugging Face's layout."""
  for (*module, kind), index, _ in places:
    merges = kind == "kernel" and (*module, "lora_a") in leaves
    kinds = (kind, "scale", *lora.ADAPTERS) if merges else (kind,)
    tensor, *adapter = hosts.fetch([leaves[*module, name][index] for name in kinds])
    if merges:  # On the host, so that the result does not depend on the layout.
      scale, a, b = adapter
      tensor = tensor + (scale * a) @ b
    yield tensor.T if index else tensor


def _own_shards(where: Any, shape: tuple[int, ...]) -> dict[tuple[range, ...], list[Any]]:
  """Returns the spans of each shard on this host, with the devices that hold a copy of it."""
  owners = collections.defaultdict(list)
  for device, index in where.addressable_devices_indices_map(shape).items():
    owners[tuple(range(n)[part] for n, part in zip(shape, index, strict=True))].append(device)
  return owners


def _read_shard(
  name: str | Path,
  stored: Mapping[str, Stored],
  naming: Naming,
  path: tuple[str, ...],
  spans: Sequence[range],
) -> np.ndarray:
  shard = np.empty([len(span) for span in spans], np.float32)
  axes = _stacked_axes(path)
  for local in np.ndindex(shard.shape[:axes]):
    tensor = naming(path, [span[i] for span, i in zip(spans, local, strict=False)])
    view, within = (shard[local].T, spans[axes:][::-1]) if axes else (shard, spans)
    view[...] = stored[tensor].read(within)
    if not np.isfinite(view).all():
      raise UserError(f"{tensor} of {name} holds NaN or infinity. Use a sound copy of the model.")
  return shard


def _stacked_axes(path: tuple[str, ...]) -> int:
  return ("layers" in path) + ("experts" in path)


def _places(tree: PyTree, naming: Naming, prefix: str = "") -> dict[str, _Place]:
  """Lists a tree's tensors in the order of their names, which is how safetensors stores them."""
  places = {}
  for path, leaf in flatten_dict(tree).items():
    axes = _stacked_axes(path)
    shape = leaf.shape[axes:][::-1] if axes else leaf.shape
    for index in np.ndindex(leaf.shape[:axes]):
      places[prefix + naming(path, index)] = _Place(path, index, shape)
  return dict(sorted(places.items()))


def _shapes(places: Mapping[str, _Place]) -> dict[str, tuple[int, ...]]:
  return {tensor: place.shape for tensor, place in places.items()}


def check_tied(
  name: str | Path, stored: Mapping[str, Stored], spans: Sequence[range], embedding: np.ndarray
) -> None:
  """Checks that a head which a tied model also stores equals these `spans` of its embedding."""
  if HEAD in stored and not np.array_equal(np.float32(stored[HEAD].read(spans)), embedding):
    raise UserError(
      f"{name} says that its head and embedding are tied, but stores a different head. "
      "Set tie_word_embeddings to false in its config.json."
    )


def check_headers(name: str | Path, stored: Mapping[str, Stored], abstract: PyTree) -> list[str]:
  """Checks that the files hold every tensor of `abstract`. Returns the names of any others."""
  shapes = tensor_shapes(abstract)
  if HEAD in stored:
    shapes.setdefault(HEAD, abstract["embed"]["embedding"].shape)
  for tensor, shape in shapes.items():
    if tensor not in stored:
      raise UserError(f"The weights of {name} lack {tensor}, which its config.json calls for.")
    if (found := stored[tensor]).shape != shape:
      raise UserError(
        f"{tensor} of {name} has shape {found.shape}, but its config.json means {shape}."
      )
    if found.dtype not in ("F64", "F32", "F16", "BF16"):
      raise UserError(f"{tensor} of {name} is {found.dtype}. Use the model's unquantized version.")
  others = (name for name in stored if name not in shapes and not name.endswith(_BUFFERS))
  return [name for name in others if not name.startswith(VISION_TENSORS)]


def warn_of_unused(name: str | Path, unused: Sequence[str]) -> None:
  """Says that these tensors are ignored."""
  if unused:
    logging.warning(
      "%s has %d tensors that its config.json does not call for, such as %s. They are left out.",
      *(name, len(unused), unused[0]),
    )
