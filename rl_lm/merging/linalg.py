"""Decompositions on the host, in float64."""

import numpy as np

from rl_lm.types import Array

# A Gram matrix squares the condition number, so at this limit it costs 6 of float64's 16 digits.
_MAX_CONDITION = 1e3
_NULL = 1e-9  # Above float64's rounding after `condensed`, and below float32's.


def svd(matrix: Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Returns the thin U, S and V of matrix = U diag(S) V^T, with S descending."""
  matrix = np.asarray(matrix, np.float64)
  rows, columns = matrix.shape
  if rows < columns:
    v, spectrum, u = svd(matrix.T)
    return u, spectrum, v
  if rows > columns and (found := _from_gram(matrix)):  # Square ones are seldom so well behaved.
    spectrum, v = found
    return matrix @ (v / spectrum), spectrum, v
  u, spectrum, vt = np.linalg.svd(matrix, full_matrices=False)
  return u, spectrum, vt.T


def singular_values(matrix: Array) -> np.ndarray:
  """Returns them in descending order."""
  matrix = np.asarray(matrix, np.float64)
  rows, columns = matrix.shape
  if rows != columns:
    squares = np.linalg.eigvalsh(matrix.T @ matrix if rows > columns else matrix @ matrix.T)
    if is_well_conditioned(squares):
      return np.sqrt(squares[::-1])
  return np.linalg.svd(matrix, compute_uv=False)


def nonzero_svd(matrix: Array, null: float = _NULL) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  """Leaves out modes below `null` times the largest. Rounding alone decides their vectors."""
  u, spectrum, v = svd(matrix)
  rank = np.count_nonzero(spectrum > null * spectrum.max(initial=0))
  return u[:, :rank], spectrum[:rank], v[:, :rank]


def polar(frame: np.ndarray) -> np.ndarray:
  """Returns U V^T: at full rank, the nearest matrix with orthonormal columns."""
  if found := _from_gram(frame):
    spectrum, v = found
    return frame @ ((v / spectrum) @ v.T)
  u, _, v = nonzero_svd(frame)
  return u @ v.T


def _from_gram(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
  """Returns S and V if they are accurate this way, which is several times as fast as an SVD."""
  squares, v = np.linalg.eigh(matrix.T @ matrix)
  return (np.sqrt(squares[::-1]), v[:, ::-1].copy()) if is_well_conditioned(squares) else None


def is_well_conditioned(squares: np.ndarray) -> bool:
  """Whether a Gram matrix with these ascending eigenvalues stands in for its matrix."""
  return bool(squares.size and squares[0] * _MAX_CONDITION**2 > squares[-1])
