"""RAM (arXiv 2601.13572): averages each entry over only the experts that changed it."""

import dataclasses

import numpy as np

from rl_lm.merging.arithmetic import Scaled, mean_where
from rl_lm.merging.tensors import Plan, Read, check_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ram(Scaled):
  """RAM.

  Attributes:
    threshold: An expert is active at an entry that it moved by more than this.
  """

  threshold: float = 1e-5

  def __post_init__(self) -> None:
    super().__post_init__()
    check_number("threshold", self.threshold, "0 or more", lambda x: x >= 0)

  def plan(self, read: Read) -> Plan:
    def combine(moves: np.ndarray) -> np.ndarray:
      return mean_where(moves, self._active(moves))

    return Plan(lambda tensor: tensor.moved(combine, self.scale), {})

  def _active(self, moves: np.ndarray) -> np.ndarray:
    return np.abs(moves) > self.threshold


@dataclasses.dataclass(frozen=True, kw_only=True)
class RamPlus(Ram):
  """RAM+, which makes up for what an expert loses where it is averaged with others.

  Attributes:
    boost: An entry where one expert alone is active is multiplied by
      1 + (boost - 1) * min(1, shared / unique). Those count its active entries in the whole model.
  """

  boost: float = 1.05

  def __post_init__(self) -> None:
    super().__post_init__()
    check_number("boost", self.boost, "1 or more", lambda x: x >= 1)

  def plan(self, read: Read) -> Plan:
    shared = unique = np.zeros(1, np.int64)
    for tensor in read("counting"):
      for active in map(self._active, tensor.task_vectors()):
        alone = active.sum(axis=0) == 1
        shared = shared + np.count_nonzero(active & ~alone, axis=1)
        unique = unique + np.count_nonzero(active & alone, axis=1)
    ratios = np.where(unique > shared, shared / np.maximum(unique, 1), 1)
    factors = 1 + (self.boost - 1) * ratios

    def combine(moves: np.ndarray) -> np.ndarray:
      active = self._active(moves)
      return mean_where(np.where(active.sum(axis=0) == 1, factors[:, None] * moves, moves), active)

    return Plan(lambda tensor: tensor.moved(combine, self.scale), {"factors": factors.tolist()})
