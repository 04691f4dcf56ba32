"""OrthoMerge-G-TIES: merges how the experts rotated each matrix, and what is left by TIES."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from rl_lm.merging.linalg import nonzero_svd
from rl_lm.merging.tall import condensed
from rl_lm.merging.tensors import Plan, Read, Tensor
from rl_lm.merging.ties import Ties

_NEGLIGIBLE = 1e-6


@dataclasses.dataclass(frozen=True, kw_only=True)
class OrthoMerge(Ties):
  """With Cay(A) = (I - A)^-1 (I + A), and `density` and `scale` going to TIES:

  Cay(A_i) = polar(W^T W_i), the rotation that brings the base W nearest to expert i
  A        = sum A_i, scaled to the mean of their norms
  merged   = W Cay(A) + TIES(W_i - W Cay(A_i))

  Each of TIES's three passes finds the rotations again, since keeping them would take a model's
  worth of memory.
  """

  def plan(self, read: Read) -> Plan:
    def residuals(purpose: str) -> Iterator[Tensor]:
      return (_split(tensor)[1] for tensor in read(purpose))

    ties = super().plan(residuals)

    def merge(tensor: Tensor) -> np.ndarray:
      rotate, rest = _split(tensor)
      merged = ties.merge(rest)
      del rest
      return merged + rotate() if rotate else merged

    return Plan(merge, ties.found)


def _split(tensor: Tensor) -> tuple[Callable[[], np.ndarray] | None, Tensor]:
  """Returns what makes W Cay(A) and the residuals as experts of a zero base, or None and itself."""
  if not tensor.is_matrix or tensor.is_unchanged:
    return None, tensor
  small, expand = condensed(tensor)
  base = np.asarray(small.base, np.float64)
  total, norms, residuals = np.zeros((base.shape[1],) * 2), [], []
  zero = np.zeros(tensor.base.shape, tensor.base.dtype)
  for expert, whole in zip(small.experts, tensor.experts, strict=True):
    if np.array_equal(whole, tensor.base):  # A residual of rounding errors would vote in TIES.
      norms.append(0.0)
      residuals.append(zero)
      continue
    generator = _generator(base, np.asarray(expert, np.float64))
    total += generator
    norms.append(float(np.linalg.norm(generator)))
    residuals.append(np.asarray(whole - expand(_rotated(base, generator)), whole.dtype))
  norm, wanted = np.linalg.norm(total), np.mean(norms)
  total *= wanted / norm if norm > _NEGLIGIBLE * wanted else 0
  rest = dataclasses.replace(tensor, base=zero, experts=residuals)
  return lambda: expand(_rotated(base, total)), rest


def _generator(base: np.ndarray, expert: np.ndarray) -> np.ndarray:
  """Returns the smallest skew-symmetric A for which Cay(A) is a polar factor of base^T expert.

  With that product's modes P and Q, Cay(A) Q = P means A (P + Q) = P - Q. At full rank there is
  one solution. A wide matrix leaves the rest of the rotation free, and an SVD's arbitrary choice
  there would swamp the norm of A. A reflection has no A, so it is left to the residual.
  """
  if base.shape[0] < base.shape[1]:  # Its rank is at most the number of rows.
    (left, base), (right, expert) = np.linalg.qr(base.T), np.linalg.qr(expert.T)
    p, _, q = nonzero_svd(base @ expert.T, _NEGLIGIBLE**2)
    p, q = left @ p, right @ q
  else:
    p, _, q = nonzero_svd(base.T @ expert, _NEGLIGIBLE**2)
  squares, v = np.linalg.eigh(2 * np.eye(p.shape[1]) + p.T @ q + q.T @ p)  # (P + Q)^T (P + Q)
  solvable = squares > _NEGLIGIBLE**2
  whiten = v[:, solvable] / np.sqrt(squares[solvable])
  basis, image = (p + q) @ whiten, (p - q) @ whiten  # A basis = image, and basis^T basis = I.
  half = (image - basis @ (basis.T @ image) / 2) @ basis.T
  return half - half.T


def _rotated(base: np.ndarray, generator: np.ndarray) -> np.ndarray:
  """Returns base Cay(A), which is 2 base (I - A)^-1 - base."""
  return 2 * np.linalg.solve(np.eye(len(generator)) + generator, base.T).T - base
