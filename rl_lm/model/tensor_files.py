"""A model's safetensors files, read a slice at a time and written a tensor at a time.

To callers every projection is [out, in], although GPT-2's files hold theirs transposed. A
vision-language model's decoder is read under the names of a plain one.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import safetensors

from rl_lm.errors import UserError
from rl_lm.model.hub import fetch, is_file_name, read_json
from rl_lm.model.senses import TEXT_TENSORS

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

SHARD_BYTES = 4 * 2**30

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_CODES = {"float32": "F32", "bfloat16": "BF16"}
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")
_TRANSPOSED = re.compile(r"(transformer\.)?h\.\d+\.\w+\.c_\w+\.weight")


class Stored(NamedTuple):
  """A tensor, as the header of its file describes it.

  Attributes:
    expert: If the file stacks a layer's experts under `name`, which of them this is.
    first_row: Where it then starts in that expert's matrix.
  """

  file: Path
  name: str
  shape: tuple[int, ...]
  dtype: str
  expert: int | None = None
  first_row: int = 0

  def read(self, spans: Sequence[range] = ()) -> np.ndarray:
    """Reads only these indices of each axis, or else all of it."""
    spans = spans or [range(size) for size in self.shape]
    index = [slice(span.start, span.stop) for span in spans]
    if self.expert is not None:
      rows = slice(self.first_row + spans[0].start, self.first_row + spans[0].stop)
      index = [slice(self.expert, self.expert + 1), rows, *index[1:]]
    with _open(self.file) as file:  # Left open, its mapped pages would count as our memory.
      if _TRANSPOSED.fullmatch(self.name):
        return np.ascontiguousarray(file.get_slice(self.name)[tuple(index[::-1])].T)
      return file.get_slice(self.name)[tuple(index)].reshape([len(span) for span in spans])


def has_weights(folder: Path) -> bool:
  """Whether the folder holds a model's safetensors, sharded or not."""
  return (folder / _SINGLE).exists() or (folder / _INDEX).exists()


def read_headers(name: str | Path) -> dict[str, Stored]:
  """Opens every file of a folder or hub id, which shows whether it is whole. Reads no tensor."""
  stored: dict[str, Stored] = {}
  for path in _weight_files(name):
    with _open(path) as file:
      for tensor in file.keys():  # noqa: SIM118 (it is not a dict)
        header = file.get_slice(tensor)
        shape = _turned(tensor, tuple(header.get_shape()))
        stored |= _by_expert(Stored(path, tensor, shape, header.get_dtype()))
  if "wte.weight" in stored:  # OpenAI's own GPT-2 files name the trunk's tensors from within it.
    return {f"transformer.{tensor}": found for tensor, found in stored.items()}
  return {tensor.replace(TEXT_TENSORS, "model.", 1): found for tensor, found in stored.items()}


def write_model(
  folder: Path,
  shapes: Shapes,
  dtype: Any,
  tensors: Iterator[np.ndarray],
  shard_bytes: int = SHARD_BYTES,
) -> None:
  """Writes tensors in the order of `shapes`, as one file or as shards of about `shard_bytes`."""
  sizes = {name: math.prod(shape) * np.dtype(dtype).itemsize for name, shape in shapes.items()}
  shards: list[dict[str, tuple[int, ...]]] = []
  room = -1
  for name, shape in shapes.items():
    if sizes[name] > room:
      shards.append({})
      room = shard_bytes
    shards[-1][name], room = shape, room - sizes[name]
  weight_map: dict[str, str] = {}
  for number, shard in enumerate(shards, 1):
    file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else _SINGLE
    write_file(folder / file, shard, dtype, tensors)
    weight_map |= dict.fromkeys(shard, file)
  if len(shards) > 1:
    metadata = {"total_size": sum(sizes.values())}
    (folder / _INDEX).write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}))


def write_file(path: Path, shapes: Shapes, dtype: Any, tensors: Iterator[np.ndarray]) -> None:
  """Takes one of `tensors` for each of `shapes`. The library's writer needs them all at once."""
  dtype, end = np.dtype(dtype), 0
  entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
  for name, shape in shapes.items():
    offsets = end, (end := end + math.prod(shape) * dtype.itemsize)
    stored = _turned(name, shape)
    entries[name] = {"dtype": _CODES[dtype.name], "shape": stored, "data_offsets": offsets}
  header = json.dumps(entries, separators=(",", ":")).encode()
  header += b" " * (-len(header) % 8)
  path.parent.mkdir(parents=True, exist_ok=True)
  with path.open("wb") as file:
    file.write(len(header).to_bytes(8, "little") + header)
    for name in shapes:
      turn = np.transpose if _TRANSPOSED.fullmatch(name) else np.asarray
      file.write(np.ascontiguousarray(turn(next(tensors)), dtype).reshape(-1).view(np.uint8).data)


def _turned(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
  """From a file's shape to the callers', or back."""
  return shape[::-1] if _TRANSPOSED.fullmatch(name) else shape


def _by_expert(stored: Stored) -> dict[str, Stored]:
  """Gives stacked experts, which transformers 5 can write, the names that they have on the hub."""
  fused = _FUSED_EXPERTS.fullmatch(stored.name)
  if not fused or len(stored.shape) != 3 or 0 in stored.shape:
    return {stored.name: stored}
  parts, (experts, rows, columns) = fused[2].split("_"), stored.shape
  rows //= len(parts)
  return {
    f"{fused[1]}.{expert}.{part}_proj.weight": stored._replace(
      shape=(rows, columns), expert=expert, first_row=place * rows
    )
    for expert in range(experts)
    for place, part in enumerate(parts)
  }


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


def _open(path: Path) -> safetensors.safe_open:
  try:
    return safetensors.safe_open(path, framework="numpy")
  except (safetensors.SafetensorError, OSError) as error:
    raise UserError(f"{path} is missing or damaged ({error}). Fetch it again.") from None
