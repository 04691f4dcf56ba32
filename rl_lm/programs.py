"""Device programs: sharing them between the runs of a process, and describing them for a plan.

Tracing a program again is most of what a small run costs, even with the compilation cache full.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax

from rl_lm.types import PyTree

T = TypeVar("T")

_BUILT: list[Any] = []


@functools.lru_cache(maxsize=128)
def _kept(make: Callable[..., Any], *arguments: Hashable) -> Any:
  return make(*arguments)


def shared(make: Callable[..., T], *arguments: Hashable) -> T:
  """Returns `make(*arguments)`, or what an equal call made. That must hold no weights."""
  return _kept(make, *arguments)


def shared_if_built(make: Callable[..., T], seam: Any, *arguments: Hashable) -> T:
  """Like `shared`, but only for a `seam` from `build_once`.

  A user's function is traced anew in each run, as it may read a variable that has since changed.
  """
  built = any(seam is known for known in _BUILT)
  return shared(make, seam, *arguments) if built else make(seam, *arguments)


@functools.lru_cache(maxsize=None, typed=True)
def build_once(build: Callable[..., Any], /, **options: Hashable) -> Any:
  """Returns one object for equal options, which alone must decide what that object computes."""
  _BUILT.append(built := build(**options))
  return built


def build_from(build: Callable[..., Any], /, **parts: Any) -> Any:
  """Like `build_once`, unless one of the parts is the user's own code."""

  def is_ours(part: Any) -> bool:
    if inspect.isfunction(part) and not part.__closure__:
      return part.__module__.startswith("rl_lm.")
    return isinstance(part, str | float | int | None) or any(part is known for known in _BUILT)

  return build_once(build, **parts) if all(map(is_ours, parts.values())) else build(**parts)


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
