"""Shrinks an embedding or a head, whose float64 decompositions would outweigh a small model."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from rl_lm.merging.linalg import is_well_conditioned
from rl_lm.merging.tensors import Tensor

_ROWS = 2048
_LEAST_SAVING = 4  # Below this factor, the eigenvectors take more memory than is saved.
_NULL = 1e-14


def condensed(tensor: Tensor) -> tuple[Tensor, Callable[[np.ndarray], np.ndarray]]:
  """Writes the matrices as W_i = Q C_i, where Q is an orthonormal basis of all their columns.

  Each C_i has (experts + 1) * width rows, and W_i's singular values and right singular vectors.
  A method built from SVDs and products gives Q times the result that it gives for the C_i.

  Returns:
    The C_i, and the function that multiplies such a result by Q. A matrix that is not that tall,
    or that no expert changed, comes back as it is.
  """
  (height, width), count = tensor.base.shape, len(tensor.experts) + 1
  as_it_is = tensor, lambda result: result
  if height < _LEAST_SAVING * count * width or tensor.is_unchanged:
    return as_it_is
  gram = np.zeros((count * width,) * 2)
  for _, block in _blocks(tensor):
    gram += block.T @ block
  if not is_well_conditioned(np.linalg.eigvalsh(gram[:width, :width])):
    return as_it_is

  # With columns of one length, a small task matrix is as accurate as the base.
  lengths = np.sqrt(np.diag(gram))
  divisors = np.where(lengths > 0, lengths, 1)[:, None]
  squares, axes = np.linalg.eigh(gram / divisors / divisors.T)
  kept = squares > _NULL * squares[-1]
  axes, roots = axes[:, kept], np.sqrt(squares[kept])
  base, *moves = np.hsplit((axes * roots).T * lengths, count)
  to_basis = axes / roots / divisors  # Q is the blocks times this, and is never whole.

  def expand(result: np.ndarray) -> np.ndarray:
    mixture, whole = to_basis @ (result - base), np.empty_like(tensor.base)
    for rows, block in _blocks(tensor):
      whole[rows] = tensor.base[rows] + block @ mixture
    return whole

  return dataclasses.replace(tensor, base=base, experts=[base + move for move in moves]), expand


def _blocks(tensor: Tensor) -> Iterator[tuple[slice, np.ndarray]]:
  """Yields some rows of the base and of each task matrix, side by side in float64."""
  for start in range(0, len(tensor.base), _ROWS):
    rows = slice(start, start + _ROWS)
    base = tensor.base[rows].astype(np.float64)
    yield rows, np.hstack([base, *(expert[rows] - base for expert in tensor.experts)])
