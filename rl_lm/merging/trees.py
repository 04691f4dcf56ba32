"""Presents parameter trees to a merger, with stacked layers taken apart."""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from rl_lm.merging.tensors import Tensor
from rl_lm.optim.roles import Parameter, Role, describe, path_name
from rl_lm.types import PyTree


class Trees:
  """A base and its experts."""

  def __init__(self, base: PyTree, experts: Sequence[PyTree]) -> None:
    if not isinstance(experts, Sequence) or not experts:
      raise ValueError("experts must be a list of one or more trees shaped like the base.")
    for index, expert in enumerate(experts):
      _check_fits(base, expert, f"Expert {index}")
    arrays = [jax.tree.map(np.asarray, tree) for tree in (base, *experts)]
    self._trees = describe(arrays[0]), *arrays

  def read(self, purpose: str = "") -> Iterator[Tensor]:
    """Makes one pass."""
    for about, *leaves in zip(*map(jax.tree.leaves, self._trees), strict=True):
      yield from _tensors(about, leaves)

  def map(self, function: Callable[[Tensor], np.ndarray]) -> PyTree:
    """Returns a copy of the base with each tensor replaced by `function` of it."""

    def map_leaf(about: Parameter, *leaves: np.ndarray) -> np.ndarray:
      result = leaves[0].copy()
      for (_, part), tensor in zip(_parts(about, result), _tensors(about, leaves), strict=False):
        part[...] = function(tensor)
      return result

    return jax.tree.map(map_leaf, *self._trees)


def _tensors(about: Parameter, leaves: Sequence[np.ndarray]) -> Iterator[Tensor]:
  if jnp.issubdtype(leaves[0].dtype, jnp.floating):
    for (name, base), *experts in zip(*(_parts(about, x) for x in leaves), strict=True):
      yield Tensor.checked(name, about.role, base, [expert for _, expert in experts])


def _parts(about: Parameter, leaf: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
  """Yields named views: each matrix as [out, in], or else the whole leaf."""
  if about.role not in (Role.KERNEL, Role.TABLE):
    yield about.name, leaf
    return
  stack = leaf.reshape(about.matrix_shape)
  # A kernel has its output side last. An embedding, and PyTorch's `weight`, have it first.
  is_kernel = about.role is Role.KERNEL or about.name.endswith("kernel")
  if is_kernel and not about.name.endswith("weight"):
    stack = stack.swapaxes(-1, -2)
  for layer in np.ndindex(stack.shape[:-2]):
    yield "/".join([about.name, *map(str, layer)]), stack[layer]


def _check_fits(base: PyTree, expert: PyTree, owner: str) -> None:
  wanted, found = (
    {path_name(path): np.shape(x) for path, x in jax.tree.leaves_with_path(tree)}
    for tree in (base, expert)
  )
  for name, shape in wanted.items():
    if name not in found:
      raise ValueError(f"{owner} lacks {name!r}, which the base has.")
    if found[name] != shape:
      raise ValueError(f"{owner} has shape {found[name]} at {name!r}, but the base has {shape}.")
  if extra := sorted(found.keys() - wanted.keys()):
    raise ValueError(f"{owner} has {extra[0]!r}, which the base lacks.")
  if len({jax.tree.structure(expert), jax.tree.structure(base)}) > 1:
    raise ValueError(f"{owner} holds the base's arrays in other kinds of container.")
