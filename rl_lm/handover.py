"""Copies weights from the learner's devices to the sampler's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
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
  senders, receivers = _by_host(x.sharding), _by_host(target)

  def evenness(axis: int) -> tuple[bool, ...]:
    return tuple(x.shape[axis] % n == 0 for n in (hosts.count(), receivers.size, senders.size))

  axis = max(range(x.ndim), key=evenness)
  slices = hosts.count() if x.shape[axis] % hosts.count() == 0 else 1
  slice_shape = [size // slices if i == axis else size for i, size in enumerate(x.shape)]

  def over(devices: np.ndarray, local: bool = False) -> NamedSharding:
    """Cuts by host, and where that divides evenly, by device too."""
    cut = ("host", "chip") if x.shape[axis] % devices.size == 0 else "host" if slices > 1 else None
    kept = devices[[jax.process_index()]] if local else devices
    return NamedSharding(Mesh(kept, ("host", "chip")), jax.P(*[None] * axis, cut))

  def viewed(x: jax.Array, shape: Sequence[int], where: NamedSharding) -> jax.Array:
    parts = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(tuple(shape), where, parts)

  own = viewed(jax.device_put(x, over(senders)), slice_shape, over(senders, local=True))
  copied = jax.device_put(own, over(receivers, local=True), may_alias=False)
  return viewed(copied, x.shape, over(receivers))


def _by_host(sharding: Any) -> np.ndarray:
  """Returns its devices, with a row for each host."""
  devices = sorted(sharding.device_set, key=lambda device: (device.process_index, device.id))
  return np.array(devices).reshape(hosts.count(), -1)
