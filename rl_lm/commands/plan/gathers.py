"""Looks in a compiled program for arrays that should exist only in shards.

After partitioning, the HLO is one chip's program, so every shape in it is one that a chip holds.
"""

import math
import re
from collections.abc import Iterator

import jax

from rl_lm import mesh as meshes
from rl_lm.model.architecture import Architecture
from rl_lm.programs import Program, arrays_in

_Shape = tuple[int, ...]

_FLOATS = re.compile(r"\b(?:bf16|f16|f32|f64)\[([\d,]+)\]")
_GATHERED = re.compile(r" = (.*?) all-(?:gather|reduce)(?:-start)?\(")


def find_gathers(hlo: str, program: Program, arch: Architecture) -> list[str]:
  """Says where `hlo`, compiled from `program`, joins the shards of a stack or of the logits."""
  return [*_stacks(hlo, program, arch.layers), *_logits(hlo, program, arch)]


def _shapes(text: str) -> set[_Shape]:
  return {tuple(map(int, sizes.split(","))) for sizes in set(_FLOATS.findall(text))}


def _stacks(hlo: str, program: Program, layers: int) -> Iterator[str]:
  """Weights, gradients, optimizer state and caches stack their layers. One may be gathered."""
  shards = {x.sharding.shard_shape(x.shape) for x in arrays_in([program.arguments, program.makes])}
  gathered = _shapes(" ".join(_GATHERED.findall(hlo))) - shards
  for path, x in jax.tree.leaves_with_path(program.arguments):
    if not (isinstance(x, jax.ShapeDtypeStruct) and x.ndim > 2 and len(x) == layers > 1):
      continue
    shard = x.sharding.shard_shape(x.shape)
    for shape in sorted(gathered):
      sizes = zip(shard, shape, x.shape, strict=True)
      between = len(shape) == x.ndim and all(b % a == c % b == 0 for a, b, c in sizes)
      if between or (shard != x.shape and layers in shape and math.prod(shape) == x.size):
        gathered.remove(shape)
        name = jax.tree_util.keystr(path[1:], simple=True, separator="/")
        yield f"gathers every layer of a stack such as {name}: {list(shape)} on each chip."


def _logits(hlo: str, program: Program, arch: Architecture) -> Iterator[str]:
  """With a tensor axis, nothing spans the vocabulary. Without, nothing spans all positions too."""
  mesh = arrays_in(program.arguments)[0].sharding.mesh
  cut = mesh.shape["tensor"] > 1 and arch.vocab_size % mesh.shape["tensor"] == 0
  by_rows = program.positions and meshes.device_count(mesh, meshes.ROWS) > 1
  tables = arch.width, arch.width // mesh.shape["fsdp"]
  for shape in sorted(shape for shape in _shapes(hlo) if arch.vocab_size in shape):
    others = math.prod(shape) // arch.vocab_size
    if others > 1 and cut:
      yield f"holds the whole vocabulary: {list(shape)} on each chip."
    elif by_rows and others >= program.positions and others not in tables:
      yield f"holds the logits of every row: {list(shape)} on each chip."
