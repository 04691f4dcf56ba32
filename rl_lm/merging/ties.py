"""TIES: trims each task vector, elects a sign for each entry, and averages those that agree."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from rl_lm.merging.arithmetic import Scaled, mean_where
from rl_lm.merging.tensors import Plan, Read, check_share

_DIGIT = 2**16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ties(Scaled):
  """TIES merging.

  Attributes:
    density: The share of each task vector that is kept: its largest entries over the whole model,
      and any that tie with the last of them.
  """

  density: float = 0.2

  def __post_init__(self) -> None:
    super().__post_init__()
    check_share("density", self.density)

  def plan(self, read: Read) -> Plan:
    cutoffs = _cutoffs(read, self.density)

    def combine(moves: np.ndarray) -> np.ndarray:
      return elect(moves * (_magnitudes(moves) >= cutoffs[:, None]))

    return Plan(lambda tensor: tensor.moved(combine, self.scale), {"cutoffs": cutoffs.tolist()})


def elect(moves: np.ndarray) -> np.ndarray:
  """Averages the nonzero values that have the sign of their sum. A sum of 0 counts as positive."""
  positive = moves.sum(axis=0) >= 0
  return mean_where(moves, ((moves > 0) & positive) | ((moves < 0) & ~positive))


def _magnitudes(moves: np.ndarray) -> np.ndarray:
  return np.abs(moves).astype(np.float32, copy=False)


def _cutoffs(read: Read, density: float) -> np.ndarray:
  """Finds each expert's smallest kept magnitude exactly, without holding or sorting its entries.

  Non-negative floats are ordered as their bits are. So one pass counts the entries by their high
  16 bits, which shows the cutoff's, and a second counts those that share them by their low 16.
  """

  def bits(purpose: str) -> Iterator[np.ndarray]:
    for tensor in read(purpose):
      for moves in tensor.task_vectors():
        yield _magnitudes(moves).view(np.uint32)

  coarse = sum(_counts(list(block // _DIGIT)) for block in bits("ranking 1/2"))
  if not isinstance(coarse, np.ndarray):  # There are no entries.
    return np.zeros(0, np.float32)
  kept = max(1, round(density * int(coarse[0].sum())))
  high, ranks = zip(*(_locate(counts, kept) for counts in coarse), strict=True)
  fine = np.zeros_like(coarse)
  for block in bits("ranking 2/2"):
    fine += _counts([row[row // _DIGIT == h] % _DIGIT for row, h in zip(block, high, strict=True)])
  low = [_locate(counts, rank)[0] for counts, rank in zip(fine, ranks, strict=True)]
  return (np.array(high, np.uint32) * _DIGIT + np.array(low, np.uint32)).view(np.float32)


def _counts(digits: list[np.ndarray]) -> np.ndarray:
  return np.stack([np.bincount(row, minlength=_DIGIT) for row in digits])


def _locate(counts: np.ndarray, rank: int) -> tuple[int, int]:
  """Returns the digit of the `rank`-th largest entry, and its rank among those of that digit."""
  digit = _DIGIT - 1 - int(np.searchsorted(np.cumsum(counts[::-1]), rank))
  return digit, rank - int(counts[digit + 1 :].sum())
