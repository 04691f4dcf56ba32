"""Puts matrices of one shape together, in batches of bounded size.

Small matrices then share their products, and large ones have the temporaries of only one.
"""

import collections
import math
import operator
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from rl_lm.optim.spreading import spread
from rl_lm.types import PyTree

# The most entries that a batch's matrices have together.
BUDGET = 2**20


def batch_shape(stack: jax.Array) -> tuple[int, ...]:
  """Returns the leading axes of a batch from `stack` [count, m, n]: (size,), or () for one."""
  count, m, n = stack.shape
  fitting = [size for size in range(2, min(BUDGET // (m * n), count) + 1) if count % size == 0]
  return tuple(fitting[-1:])


def in_batches(function: Callable[..., PyTree], *stacks: PyTree) -> PyTree:
  """Applies a function of one matrix to a stack, a batch at a time."""
  size = next(iter(batch_shape(stacks[0])), None)
  return jax.lax.map(lambda one: function(*one), stacks, batch_size=size)


def map_matrices(
  function: Callable[..., tuple],
  kernels: Mapping[int, tuple],
  shardings: Mapping[int, NamedSharding] | None = None,
) -> list[dict[int, PyTree]]:
  """Returns each of `function`'s results for each kernel, with the kernel's own leading axes.

  Args:
    function: Its arguments and results have one leading axis, whose entries it treats separately.
    kernels: The arguments for each. The first has shape [*layers, m, n] and decides the others'.
    shardings: Those of the kernels whose matrices are to be dealt out to a mesh's devices.
  """
  shardings = shardings or {}
  layers = {i: arguments[0].shape[:-2] for i, arguments in kernels.items()}
  stacks = {i: _reshape_front(kernels[i], len(layers[i]), (-1,)) for i in kernels}
  found = {}
  for pack in _packs({i: arguments[0] for i, arguments in stacks.items()}, shardings):
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), *(stacks[i] for i in pack))
    results, end = spread(function, shardings.get(pack[0]), *joined), 0
    for i in pack:
      own = operator.itemgetter(slice(end, end := end + math.prod(layers[i])))
      found[i] = _reshape_front(jax.tree.map(own, results), 1, layers[i])
  return [dict(zip(found, part, strict=True)) for part in zip(*found.values(), strict=True)]


def _reshape_front(tree: PyTree, axes: int, shape: tuple[int, ...]) -> PyTree:
  return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[axes:]), tree)


def _packs(
  stacks: Mapping[int, jax.Array], shardings: Mapping[int, NamedSharding]
) -> list[list[int]]:
  """Groups like stacks while they fit the budget. Joining copies, so large ones stay alone."""
  by_kind: dict[tuple, list[list[int]]] = collections.defaultdict(list)
  for i, stack in stacks.items():
    packs = by_kind[stack.shape[1:], stack.dtype, shardings.get(i)]
    if not packs or stack.size + sum(stacks[j].size for j in packs[-1]) > BUDGET:
      packs.append([])
    packs[-1].append(i)
  return [pack for packs in by_kind.values() for pack in packs]
