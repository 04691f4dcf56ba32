"""The device mesh, and how weights and batches are laid out on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from rl_lm import hosts
from rl_lm.errors import UserError
from rl_lm.types import PyTree

Axes: TypeAlias = str | tuple[str, ...] | None
AnyMesh: TypeAlias = Mesh | AbstractMesh

ROWS = ("data", "fsdp")
AXES = (*ROWS, "tensor")

# A matrix's two axes, by its module's name. Optimizer state repeats the weights' paths, so it
# follows them. The axes that stack layers and experts stay whole.
_MATRIX_AXES: dict[str, tuple[Axes, Axes]] = {
  "embed": ("tensor", "fsdp"),
  "lm_head": ("tensor", "fsdp"),
  "qkv_proj": ("fsdp", "tensor"),
  "q_proj": ("fsdp", "tensor"),
  "k_proj": ("fsdp", "tensor"),
  "v_proj": ("fsdp", "tensor"),
  "o_proj": ("tensor", "fsdp"),
  "gate_proj": ("fsdp", "tensor"),
  "up_proj": ("fsdp", "tensor"),
  "down_proj": ("tensor", "fsdp"),
  "router": ("fsdp", None),
}

# The GiB that the TPU compiler lets a program use, by `device_kind`.
_TPU_GIB = {"TPU v4": 30.75, "TPU v5 lite": 15.75, "TPU v5": 95.74, "TPU v6 lite": 31.25}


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
  try:
    grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
  except (AssertionError, NotImplementedError):  # A part of a TPU slice that is not a box.
    grid = np.reshape(devices, shape)
  return Mesh(grid, AXES, axis_types=(AxisType.Auto,) * 3)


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


def device_memory(device: Any) -> int | None:
  """Returns an accelerator's bytes, or None if unknown. Any host's device gives the same answer."""
  if device.device_kind in _TPU_GIB:
    return int(_TPU_GIB[device.device_kind] * 2**30)
  alike = [own for own in jax.local_devices() if own.device_kind == device.device_kind]
  limit = alike and (alike[0].memory_stats() or {}).get("bytes_limit")
  return limit // 2**28 * 2**28 if limit else None  # Cards of one kind differ a little.


def mesh_of(x: Any) -> AnyMesh:
  """Returns the mesh that an array or tracer lies on. Any but ours counts as one device."""
  mesh = jax.typeof(x).sharding.mesh
  return mesh if mesh.auto_axes == AXES else AbstractMesh((1, 1, 1), AXES)


def device_count(mesh: AnyMesh, axes: Axes) -> int:
  """Returns the number of shards that `axes` cut a dimension into."""
  return math.prod(mesh.shape[axis] for axis in ((axes,) if isinstance(axes, str) else axes or ()))


def sharding(mesh: AnyMesh, shape: Sequence[int] = (), axes: Sequence[Axes] = ()) -> NamedSharding:
  """Shards the leading dimensions over `axes`, leaving whole any that does not divide evenly."""
  spec = [
    axis if size % device_count(mesh, axis) == 0 else None
    for size, axis in zip(shape, axes, strict=False)
  ]
  return NamedSharding(mesh, PartitionSpec(*spec))


def constrain(mesh: AnyMesh, x: jax.Array, *axes: Axes) -> jax.Array:
  """Has the compiler lay `x` out as `sharding` would. Dimensions beyond `axes` are whole."""
  return x if mesh.size == 1 else jax.lax.with_sharding_constraint(x, sharding(mesh, x.shape, axes))


def on_shards(
  mesh: AnyMesh, function: Callable[..., PyTree], in_specs: PyTree, out_specs: PyTree
) -> Callable[..., PyTree]:
  """Has each device run `function` on its own shards, so that the compiler can gather nothing."""
  if mesh.size == 1:
    return function
  return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def weight_shardings(mesh: AnyMesh, tree: PyTree, gathered: bool = False) -> PyTree:
  """Returns a sharding for each leaf of a model's weights, gradients or optimizer state.

  With `gathered`, it is the layout that products need: cut along the tensor axis alone.
  """

  def of_leaf(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> NamedSharding:
    names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    stacked = ("layers" in names) + ("experts" in names)
    module = next((name for name in names if name in _MATRIX_AXES), None)
    if module is None or leaf.ndim != stacked + 2:
      return sharding(mesh)
    first, second = (None if gathered and a == "fsdp" else a for a in _MATRIX_AXES[module])
    axes = None if "lora_b" in names else first, None if "lora_a" in names else second
    return sharding(mesh, leaf.shape, [*[None] * stacked, *axes])

  return jax.tree.map_with_path(of_leaf, tree)


def gather_weights(mesh: AnyMesh, weights: PyTree, cast: Callable[[PyTree], PyTree]) -> PyTree:
  """Under `jit`, casts the weights and joins their shards along the fsdp axis, in that order."""

  def gather(old: jax.Array, x: jax.Array, cut: NamedSharding, joined: NamedSharding) -> jax.Array:
    if x.dtype != old.dtype:  # The compiler might move the wider type.
      x = jax.lax.with_sharding_constraint(x, cut)
    return jax.lax.with_sharding_constraint(x, joined)

  layouts = (weight_shardings(mesh, weights, gathered) for gathered in (False, True))
  return jax.tree.map(gather, weights, cast(weights), *layouts)


def abstract_weights(mesh: Mesh, tree: PyTree, gathered: bool = False) -> PyTree:
  """Describes `tree` as it would lie on the mesh, without allocating it."""
  return jax.tree.map(
    lambda leaf, where: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where),
    tree,
    weight_shardings(mesh, tree, gathered),
  )


def shard_rows(mesh: Mesh, tree: PyTree) -> PyTree:
  """Splits the first dimension of every leaf over the data and fsdp axes."""
  return hosts.put(tree, jax.tree.map(lambda leaf: sharding(mesh, leaf.shape, [ROWS]), tree))
