"""A device program with its arguments only described, so that it can be compiled and measured."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax

from rl_lm.types import PyTree


@dataclasses.dataclass(frozen=True)
class Program:
  """One of a run's programs.

  Attributes:
    name: What it does.
    function: The very jitted function that the run calls.
    arguments: For that function, with a `ShapeDtypeStruct` for each array on the devices.
    held: What lies on the devices meanwhile, by name, whether it is an argument or not. An array
      that appears twice is the same object both times.
    makes: Results that it lays out more coarsely than its arguments, on purpose.
    positions: How many it computes logits for, over all devices.
  """

  name: str
  function: Any
  arguments: tuple[Any, ...]
  held: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
  makes: PyTree = None
  positions: int = 0


def arrays_in(tree: PyTree) -> list[jax.ShapeDtypeStruct]:
  """Returns the described arrays, each once."""
  leaves = jax.tree.leaves(tree)
  return list({id(x): x for x in leaves if isinstance(x, jax.ShapeDtypeStruct)}.values())


def device_bytes(tree: PyTree) -> int:
  """Returns what the described arrays take on each device."""
  return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays_in(tree))
