"""Deals the matrices of a sharded stack out to the devices, whole, and takes the results back.

An SVD cannot be cut into shards. Left to the compiler, every device would gather every matrix and
repeat the work of the others.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from rl_lm.optim.roles import path_name
from rl_lm.types import PyTree

# Under `jit` an array does not tell its layout, and optax's `init` has no argument to pass it in.
_SHARDINGS: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar("shardings")


@contextlib.contextmanager
def sharded_as(shardings: PyTree) -> Iterator[None]:
  """Has ISO's `init` and `update` share their work among devices, if traced within it.

  Args:
    shardings: The `NamedSharding` of each parameter. The axes that stack matrices should be whole.
  """
  token = _SHARDINGS.set({path_name(at): x for at, x in jax.tree.leaves_with_path(shardings)})
  try:
    yield
  finally:
    _SHARDINGS.reset(token)


def matrix_shardings(params: PyTree) -> dict[int, NamedSharding]:
  """Returns `matrix_sharding` by leaf number, as far as `sharded_as` has given one."""
  known = _SHARDINGS.get({})
  leaves = enumerate(jax.tree.leaves_with_path(params))
  found = {i: matrix_sharding(known.get(path_name(at)), jnp.ndim(x)) for i, (at, x) in leaves}
  return {i: sharding for i, sharding in found.items() if sharding}


def matrix_sharding(sharding: Any, ndim: int) -> NamedSharding | None:
  """Returns how a leaf's last two axes are cut, or None if it is not on a mesh of several."""
  if not isinstance(sharding, NamedSharding) or sharding.mesh.size == 1 or ndim < 2:
    return None
  return NamedSharding(sharding.mesh, jax.P(*(*sharding.spec, *[None] * ndim)[ndim - 2 : ndim]))


def spread(
  function: Callable[..., PyTree], sharding: NamedSharding | None, *stacks: PyTree
) -> PyTree:
  """Returns `function(*stacks)`, with each device given its share of the leading axis.

  Args:
    function: Treats the entries of its arguments' and results' leading axis separately.
    sharding: How the matrices among them, which have three axes, are cut. None means no mesh.
    *stacks: Its arguments.
  """
  if sharding is None:
    return function(*stacks)
  mesh, count = sharding.mesh, len(jax.tree.leaves(stacks)[0])
  cuts = [(axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in sharding.spec]
  others = tuple(axis for axis in mesh.axis_names if axis not in sum(cuts, ()))

  def size(axes: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)

  # Each group of mesh axes, with the dimension of a stack that it may cut.
  groups = [(axes, dim) for dim, axes in enumerate([others, *cuts]) if size(axes) > 1]

  def spec_of(x: jax.Array) -> jax.P:
    spec: list[Any] = [None] * 3
    for axes, dim in groups:
      spec[dim] = axes if dim and x.ndim == 3 and x.shape[dim] % size(axes) == 0 else None
    return jax.P(*spec[: x.ndim])

  def deal(x: jax.Array, spec: jax.P) -> jax.Array:
    # Spare devices repeat the last matrix. One of zeros would need the slow retraction.
    x = jnp.pad(x, [(0, -count % mesh.size), *[(0, 0)] * (x.ndim - 1)], mode="edge")
    for axes, dim in groups:
      if dim < len(spec) and spec[dim]:
        x = jax.lax.all_to_all(x, axes, 0, dim, tiled=True)
      else:
        share = len(x) // size(axes)
        x = jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(axes) * share, share)
    return x

  def take_back(x: jax.Array, spec: jax.P) -> jax.Array:
    for axes, dim in reversed(groups):
      if dim < len(spec) and spec[dim]:
        x = jax.lax.all_to_all(x, axes, dim, 0, tiled=True)
      else:
        x = jax.lax.all_gather(x, axes, tiled=True)
    return x[:count]

  inward, outward = jax.tree.map(spec_of, (stacks, jax.eval_shape(function, *stacks)))

  def on_device(*shards: PyTree) -> PyTree:
    return jax.tree.map(take_back, function(*jax.tree.map(deal, shards, inward)), outward)

  sharded = jax.shard_map(on_device, mesh=mesh, in_specs=inward, out_specs=outward, check_vma=False)
  return sharded(*stacks)
