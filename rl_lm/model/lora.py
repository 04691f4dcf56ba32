"""Low-rank adapters, which lie in the weights' tree beside the kernels that they adapt."""

from flax.traverse_util import flatten_dict, unflatten_dict

from rl_lm.types import PyTree

ADAPTERS = ("lora_a", "lora_b")


def split(params: PyTree) -> tuple[PyTree, PyTree]:
  """Returns the weights that are trained, and the frozen ones. Without adapters, none is frozen."""
  leaves = flatten_dict(params)
  adapters = {path: leaf for path, leaf in leaves.items() if path[-1] in ADAPTERS}
  if not adapters:
    return params, {}
  frozen = {path: leaf for path, leaf in leaves.items() if path not in adapters}
  return unflatten_dict(adapters), unflatten_dict(frozen)


def join(trained: PyTree, frozen: PyTree) -> PyTree:
  """The inverse of `split`."""
  return unflatten_dict(flatten_dict(frozen) | flatten_dict(trained))
