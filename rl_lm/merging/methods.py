"""The merging methods by name, and the entry points for trees."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from rl_lm.merging.arithmetic import Average, TaskArithmetic
from rl_lm.merging.dare import Dare, DareTies
from rl_lm.merging.iso import Iso
from rl_lm.merging.orthomerge import OrthoMerge
from rl_lm.merging.ram import Ram, RamPlus
from rl_lm.merging.tensors import Merger
from rl_lm.merging.ties import Ties
from rl_lm.merging.trees import Trees
from rl_lm.merging.tsv import Tsv
from rl_lm.types import PyTree

METHODS: Mapping[str, type[Merger]] = {
  "iso": Iso,
  "average": Average,
  "task_arithmetic": TaskArithmetic,
  "ties": Ties,
  "dare": Dare,
  "dare_ties": DareTies,
  "tsv": Tsv,
  "ram": Ram,
  "ram_plus": RamPlus,
  "orthomerge": OrthoMerge,
}


def merge(base: PyTree, experts: Sequence[PyTree], method: str = "iso", **options: Any) -> PyTree:
  """Merges experts that were tuned from `base`, without data.

  Args:
    base: A tree of arrays, or a single array. Kernels are [*layers, in, out] and embeddings
      [vocabulary, width]. Integer leaves are copied from it.
    experts: One or more trees with the base's structure and shapes.
    method: A key of `METHODS`.
    **options: Fields of that method's class.

  Returns:
    A tree of NumPy arrays with the base's structure and dtypes.

  Raises:
    ValueError: For an unknown method, an unknown or impossible option, no experts, a tree that
      doesn't fit the base, or a weight that is not finite.
  """
  merger, trees = make_merger(method, options), Trees(base, experts)
  return trees.map(merger.plan(trees.read).merge)


def iso_merge(base: PyTree, experts: Sequence[PyTree], *, keep_ratio: float = 0.9) -> PyTree:
  """Is `merge` with the method `iso`."""
  return merge(base, experts, "iso", keep_ratio=keep_ratio)


def make_merger(method: str, options: Mapping[str, Any]) -> Merger:
  """Checks the name and the options."""
  if method not in METHODS:
    raise ValueError(f"There is no method {method!r}. Choose from: {', '.join(METHODS)}.")
  known = [field.name for field in dataclasses.fields(METHODS[method])]
  for name in options:
    if name not in known:
      raise ValueError(f"The method {method} has no option {name!r}. It takes: {', '.join(known)}.")
  return METHODS[method](**options)
