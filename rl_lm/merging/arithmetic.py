"""Sums and means of task vectors, which are expert - base."""

import dataclasses

import numpy as np

from rl_lm.merging.tensors import Plan, Read, check_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scaled:
  """A method whose result is base + scale * (the combined task vector)."""

  scale: float = 1.0

  def __post_init__(self) -> None:
    check_number("scale", self.scale)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Average(Scaled):
  """The mean of the task vectors."""

  def plan(self, read: Read) -> Plan:
    return Plan(lambda tensor: tensor.moved(mean, self.scale), {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskArithmetic(Scaled):
  """The sum of the task vectors."""

  def plan(self, read: Read) -> Plan:
    return Plan(lambda tensor: tensor.moved(total, self.scale), {})


def total(moves: np.ndarray) -> np.ndarray:
  """Adds up task vectors, [experts, entries]."""
  return moves.sum(axis=0)


def mean(moves: np.ndarray) -> np.ndarray:
  """Averages task vectors, [experts, entries]."""
  return moves.mean(axis=0)


def mean_where(moves: np.ndarray, counted: np.ndarray) -> np.ndarray:
  """Averages each entry over the experts that are `counted` there. With none it is 0."""
  return (moves * counted).sum(axis=0) / np.maximum(counted.sum(axis=0, dtype=moves.dtype), 1)
