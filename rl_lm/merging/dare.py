"""DARE: drops entries of each task vector at random, and scales up the rest to keep its mean."""

import dataclasses
import numbers

import numpy as np

from rl_lm.merging.arithmetic import Scaled, total
from rl_lm.merging.tensors import Plan, Read, Tensor, check_number
from rl_lm.merging.ties import elect


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dare(Scaled):
  """DARE, then task arithmetic.

  Attributes:
    drop: The chance that an entry is dropped.
    seed: Decides which are, together with the expert's place and the tensor's name.
  """

  drop: float = 0.5
  seed: int = 0

  def __post_init__(self) -> None:
    super().__post_init__()
    check_number("drop", self.drop, "at least 0 and below 1", lambda x: 0 <= x < 1)
    check_number(
      "seed", self.seed, "whole and 0 or more", lambda x: x >= 0 and isinstance(x, numbers.Integral)
    )

  def plan(self, read: Read) -> Plan:
    return Plan(self._merge, {})

  def _merge(self, tensor: Tensor) -> np.ndarray:
    keys = np.random.SeedSequence([self.seed, *tensor.name.encode()]).spawn(len(tensor.experts))
    streams = [np.random.default_rng(key) for key in keys]

    def combine(moves: np.ndarray) -> np.ndarray:
      kept = np.stack([stream.random(moves.shape[1]) >= self.drop for stream in streams])
      return self._combine(moves * kept / (1 - self.drop))

    return tensor.moved(combine, self.scale)

  def _combine(self, moves: np.ndarray) -> np.ndarray:
    return total(moves)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DareTies(Dare):
  """DARE, then the sign election of TIES."""

  def _combine(self, moves: np.ndarray) -> np.ndarray:
    return elect(moves)
