"""How far tuning changed a matrix's singular values, and the swap that undoes it."""

import dataclasses
import math

import numpy as np

from rl_lm.merging.linalg import singular_values, svd
from rl_lm.merging.tall import condensed
from rl_lm.merging.tensors import Plan, Read, Tensor, check_number
from rl_lm.merging.trees import Trees
from rl_lm.types import Array, PyTree


def spectral_drift(base: Array, tuned: Array) -> float:
  """Returns |sigma(W) - sigma(W0)| / |W - W0|, from 0 to 1, or NaN if the matrix is unchanged.

  A random change gives about 1 / sqrt(max(m, n)), so compare small models by `kappa`.
  """
  return measure_spectrum(svd(base), base, tuned, max(np.shape(base)))["spectral_drift"]


def kappa(base: Array, tuned: Array) -> float:
  """Returns max(m, n) |diag(U0^T (W - W0) V0)|^2 / |W - W0|^2, or NaN if the matrix is unchanged.

  It is the share of the change that goes to the singular values, over a random change's share.
  """
  return measure_spectrum(svd(base), base, tuned, max(np.shape(base)))["kappa"]


def measure_spectrum(
  modes: tuple[np.ndarray, np.ndarray, np.ndarray], base: Array, tuned: Array, length: int
) -> dict[str, float]:
  """Returns both measures and the change's norm, given the base's SVD and max(m, n)."""
  (u, spectrum, v), move = modes, np.array(tuned, np.float64)
  if move.shape != np.shape(base):
    raise ValueError(f"The matrix has shape {move.shape}, but the base has {np.shape(base)}.")
  drift = float(np.linalg.norm(singular_values(move) - spectrum))
  move -= np.asarray(base)
  if not (norm := float(np.linalg.norm(move))):
    return {"update_norm": 0.0, "spectral_drift": math.nan, "kappa": math.nan}
  along = float(np.linalg.norm(np.einsum("ij,ij->j", u, move @ v)))
  return {
    "update_norm": norm,
    "spectral_drift": drift / norm,
    "kappa": length * (along / norm) ** 2,
  }


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpectrumSwap:
  """Gives each matrix of one expert, U S V^T, the spectrum (1 - alpha) S0 + alpha S.

  At 0 it is the nearest matrix with the base's spectrum S0. Other tensors stay the expert's.
  """

  alpha: float

  def __post_init__(self) -> None:
    check_number("alpha", self.alpha)

  def plan(self, read: Read) -> Plan:
    return Plan(self._swap, {})

  def _swap(self, tensor: Tensor) -> np.ndarray:
    if not tensor.is_matrix or tensor.is_unchanged:
      return tensor.experts[0]
    small, expand = condensed(tensor)
    mixed = (1 - self.alpha) * singular_values(small.base)
    u, spectrum, v = svd(*small.experts)
    return expand(u @ (v * (mixed + self.alpha * spectrum)).T)


def spectrum_swap(base: PyTree, tuned: PyTree, alpha: float = 0.0) -> PyTree:
  """Applies `SpectrumSwap` to a tree, read as `merge` reads it."""
  trees = Trees(base, [tuned])
  return trees.map(SpectrumSwap(alpha=alpha).plan(trees.read).merge)
