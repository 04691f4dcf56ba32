"""Copies weights from the learner's devices to the sampler's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from rl_lm import hosts
from rl_lm.types import PyTree


def hand_over(tree: PyTree, shardings: PyTree) -> Callable[[], PyTree]:
  """Starts a copy that shares no memory with `tree`, and returns a function that finishes it.

  This runs programs only on `tree`'s devices and the function only on those of `shardings`, so each
  can be called by the thread that dispatches there.
  """
  if hosts.count() == 1:
    copied = jax.device_put(tree, shardings, may_alias=False)
    return lambda: copied
  waiting = [jax.tree.map(_copy_within_hosts, tree, shardings)]
  return functools.cache(lambda: jax.device_put(waiting.pop(), shardings))


def _copy_within_hosts(x: jax.Array, target: NamedSharding) -> jax.Array:
  """Not every backend can send between two sets of devices, so each host copies one slice."""
  senders, receivers = (
    sorted(where.device_set, key=lambda d: (d.process_index, d.id))
    for where in (x.sharding, target)
  )
  cuts = math.lcm(len(senders), len(receivers))
  axis = next((axis for axis, size in enumerate(x.shape) if size % cuts == 0), None)
  slice_shape = [size // hosts.count() if i == axis else size for i, size in enumerate(x.shape)]

  def along(devices: Sequence[Any], local: bool = False) -> NamedSharding:
    kept = [d for d in devices if not local or d.process_index == jax.process_index()]
    spec = ("devices" if i == axis else None for i in range(x.ndim))
    return NamedSharding(Mesh(kept, ("devices",)), jax.P(*spec))

  def viewed(x: jax.Array, shape: Sequence[int], where: NamedSharding) -> jax.Array:
    parts = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(tuple(shape), where, parts)

  own = viewed(jax.device_put(x, along(senders)), slice_shape, along(senders, local=True))
  copied = jax.device_put(own, along(receivers, local=True), may_alias=False)
  return viewed(copied, x.shape, along(receivers))
