"""What a merger sees of the models: one tensor at a time, in as many passes as it needs.

Trees in memory and files on a disk both come in this form, so each method is written once.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from rl_lm.optim.roles import Role
from rl_lm.types import Array

_BLOCK = 2**17  # Entries at a time: temporaries stay in the cache, however large the tensor.


@dataclasses.dataclass(frozen=True)
class Tensor:
  """One tensor of the base and of each expert, in float32 or wider. A matrix is [out, in]."""

  name: str
  role: Role
  base: np.ndarray
  experts: Sequence[np.ndarray]

  @classmethod
  def checked(cls, name: str, role: Role, base: Array, experts: Sequence[Array]) -> "Tensor":
    """Widens the arrays, and refuses those that are not finite."""
    arrays = [np.asarray(x) for x in (base, *experts)]
    dtype = np.float64 if any(x.dtype == np.float64 for x in arrays) else np.float32
    arrays = [np.asarray(x, dtype, order="C") for x in arrays]
    for index, array in enumerate(arrays):
      if not np.isfinite(array).all():
        owner = f"Expert {index - 1}" if index else "The base"
        raise ValueError(f"{owner} has NaN or infinity in {name!r}.")
    return cls(name, role, arrays[0], arrays[1:])

  @property
  def is_matrix(self) -> bool:
    """Whether it is a projection, an embedding or a head."""
    return self.role in (Role.KERNEL, Role.TABLE)

  @property
  def is_unchanged(self) -> bool:
    """Whether every expert left it as it was, as LoRA leaves an embedding."""
    return all(np.array_equal(expert, self.base) for expert in self.experts)

  def task_vectors(self) -> Iterator[np.ndarray]:
    """Yields expert - base, flattened, in blocks of shape [experts, entries]."""
    base, experts = self.base.ravel(), [expert.ravel() for expert in self.experts]
    for start in range(0, base.size, _BLOCK):
      block = slice(start, start + _BLOCK)
      yield np.stack([expert[block] for expert in experts]) - base[block]

  def moved(self, combine: Callable[[np.ndarray], np.ndarray], scale: float = 1.0) -> np.ndarray:
    """Returns base + scale * combine(task vectors), for a rule that goes entry by entry."""
    result = self.base.flatten()
    for number, block in enumerate(self.task_vectors()):
      result[number * _BLOCK : (number + 1) * _BLOCK] += scale * combine(block)
    return result.reshape(self.base.shape)


# Starts a pass over the models. Its argument says what for, as a progress bar would.
Read: TypeAlias = Callable[[str], Iterable[Tensor]]


class Plan(NamedTuple):
  """A method, fitted to its models.

  Attributes:
    merge: Returns one tensor of the result.
    found: What the method worked out, as JSON values. It is complete after the last tensor.
  """

  merge: Callable[[Tensor], np.ndarray]
  found: dict[str, Any]


class Merger(Protocol):
  """A dataclass whose fields are the method's options."""

  __dataclass_fields__: ClassVar[dict[str, Any]]

  def plan(self, read: Read) -> Plan:
    """Makes the passes, if any, that the method needs before it can merge a tensor."""


def check_number(
  name: str, value: Any, wanted: str = "finite", holds: Callable[[Any], bool] = lambda _: True
) -> None:
  """Refuses an option that is not a finite number for which `holds` is true."""
  is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
  if not (is_number and -math.inf < float(value) < math.inf and holds(value)):
    raise ValueError(f"The option {name} is {value!r}, but must be a number that is {wanted}.")


def check_share(name: str, value: Any) -> None:
  """Refuses a share that would keep nothing, or more than all."""
  check_number(name, value, "above 0 and at most 1", lambda x: 0 < x <= 1)
