"""The device mesh, and how weights and batches are laid out on it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from rl_lm import hosts
from rl_lm.errors import UserError
from rl_lm.types import PyTree

Axes: TypeAlias = str | tuple[str, ...] | None

ROWS = ("data", "fsdp")

# By a name in the leaf's path. Optimizer state repeats those paths, so it follows its weights.
_WEIGHT_AXES: dict[str, tuple[Axes, ...]] = {
  "embedding": ("tensor", "fsdp"),
  "q_proj": (None, "fsdp", "tensor"),
  "k_proj": (None, "fsdp", "tensor"),
  "v_proj": (None, "fsdp", "tensor"),
  "o_proj": (None, "tensor", "fsdp"),
  "gate_proj": (None, "fsdp", "tensor"),
  "up_proj": (None, "fsdp", "tensor"),
  "down_proj": (None, "tensor", "fsdp"),
}


def make_mesh(
  data: int = 1, fsdp: int = 1, tensor: int = 1, devices: Sequence[Any] = (), key: str = "mesh"
) -> Mesh:
  """Returns a mesh over the first devices. One size may be -1, for all that the others leave."""
  devices = devices or jax.devices()
  sizes = {"data": data, "fsdp": fsdp, "tensor": tensor}
  asked = ", ".join(f"{key}.{axis}={size}" for axis, size in sizes.items())
  if list(sizes.values()).count(-1) > 1 or any(size < 1 and size != -1 for size in sizes.values()):
    raise UserError(f"{asked}: sizes must be positive, and at most one may be -1.")
  fixed = abs(math.prod(sizes.values()))
  if fixed > len(devices):
    raise UserError(f"{asked} needs {fixed} devices, but JAX sees {len(devices)}.")
  shape = tuple(len(devices) // fixed if size == -1 else size for size in sizes.values())
  if hosts.count() > 1 and math.prod(shape) < len(devices):
    raise UserError(f"{asked} leaves out some of the hosts' {len(devices)} devices. Use them all.")
  devices = devices[: math.prod(shape)]
  return jax.make_mesh(shape, tuple(sizes), axis_types=(AxisType.Auto,) * 3, devices=devices)


def make_meshes(options: Mapping[str, Any], devices: Sequence[Any] = ()) -> tuple[Mesh, Mesh]:
  """Returns the learner's mesh and the sampler's, from the config's `mesh` section.

  They are one mesh unless the sampler has devices of its own, which are the last of each host's.
  """
  devices, apart = devices or jax.devices(), options["sampler"]["devices"]
  sizes = options["data"], options["fsdp"], options["tensor"]
  if not apart:
    return (make_mesh(*sizes, devices),) * 2
  owners = sorted({device.process_index for device in devices})
  if apart % len(owners) or apart >= len(devices):
    raise UserError(
      f"mesh.sampler.devices is {apart}. It must be a multiple of the {len(owners)} host(s), and "
      f"leave some of the {len(devices)} devices to the learner."
    )
  by_host = ([d for d in devices if d.process_index == owner] for owner in owners)
  own = [device for local in by_host for device in local[-apart // len(owners) :]]
  layout = -1, options["sampler"]["fsdp"], options["sampler"]["tensor"]
  learner = make_mesh(*sizes, [device for device in devices if device not in own])
  return learner, make_mesh(*layout, own, "mesh.sampler")


def device_count(mesh: Mesh, axes: Axes) -> int:
  """Returns the number of shards that `axes` cut a dimension into."""
  return math.prod(mesh.shape[axis] for axis in ((axes,) if isinstance(axes, str) else axes or ()))


def sharding(mesh: Mesh, shape: Sequence[int] = (), axes: Sequence[Axes] = ()) -> NamedSharding:
  """Shards the leading dimensions over `axes`, leaving whole any that does not divide evenly."""
  spec = [
    axis if size % device_count(mesh, axis) == 0 else None
    for size, axis in zip(shape, axes, strict=False)
  ]
  return NamedSharding(mesh, PartitionSpec(*spec))


def weight_shardings(mesh: Mesh, tree: PyTree) -> PyTree:
  """Returns a sharding for each leaf of a model's weights, gradients or optimizer state."""

  def of_leaf(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
    for name, axes in _WEIGHT_AXES.items():
      if name in jax.tree_util.keystr(path) and len(axes) == leaf.ndim:
        return sharding(mesh, leaf.shape, axes)
    return sharding(mesh)

  return jax.tree.map_with_path(of_leaf, tree)


def abstract_weights(mesh: Mesh, tree: PyTree) -> PyTree:
  """Describes `tree` as it would lie on the mesh, without allocating it."""
  return jax.tree.map(
    lambda leaf, where: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where),
    tree,
    weight_shardings(mesh, tree),
  )


def shard_rows(mesh: Mesh, tree: PyTree) -> PyTree:
  """Splits the first dimension of every leaf over the data and fsdp axes."""
  return hosts.put(tree, jax.tree.map(lambda leaf: sharding(mesh, leaf.shape, [ROWS]), tree))
