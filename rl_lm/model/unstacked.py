"""Each layer's kernels apart and transposed, for decoding on a CPU.

For a few rows, cutting a kernel out of its stack and rearranging it costs more than the product.
Kernels that read the same input are joined, so that there are fewer products to compile and run.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from rl_lm.model.products import project_few
from rl_lm.types import PyTree

_SAME_INPUT = (
  ("qkv_proj", "q_proj", "k_proj", "v_proj"),
  ("o_proj",),
  ("gate_proj", "up_proj"),
  ("down_proj",),
)


def with_unstacked_kernels(params: PyTree) -> PyTree:
  """Adds the copies, which the decoder then multiplies by. The result has no gradient.

  Adapters are not merged in, as bfloat16 would lose them.
  """
  layers, apart = params["layers"], {}
  for names in _joined(layers):
    stacks = [layers[name]["kernel"] for name in names]
    apart[names[0]] = [_transposed(stacks, number) for number in range(len(stacks[0]))]
  return {**params, "unstacked": apart}


def _joined(layers: PyTree) -> list[list[str]]:
  """Returns the projections that the model has, by their input."""
  return [own for names in _SAME_INPUT if (own := [name for name in names if name in layers])]


@jax.jit
def _transposed(stacks: Sequence[jax.Array], number: jax.Array) -> jax.Array:
  kernels = jax.lax.optimization_barrier([stack[number] for stack in stacks])  # Faster than fused.
  return jnp.concatenate([kernel.T for kernel in kernels])


class Unstacked:
  """Multiplies by the copies of layer `number`, whose own weights are `params`."""

  def __init__(self, copies: PyTree, params: PyTree, number: jax.Array) -> None:
    self._copies, self._params, self._number = copies, params, number
    self._products: dict[str, jax.Array] = {}

  def __call__(self, name: str, x: jax.Array) -> jax.Array:
    """Returns `x` times a projection's kernel. Those joined to it must be given the same `x`."""
    if name not in self._products:
      names = next(names for names in _joined(self._params) if name in names)
      branches = [functools.partial(project_few, matrix) for matrix in self._copies[names[0]]]
      ends = itertools.accumulate(self._params[n]["kernel"].shape[1] for n in names[:-1])
      parts = jnp.split(jax.lax.switch(self._number, branches, x), list(ends), axis=1)
      self._products |= zip(names, parts, strict=True)
    return self._products[name]
