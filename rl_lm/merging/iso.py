"""ISO-Merger: adds up how the experts turned the base's singular vectors, and keeps its spectrum.

Zhu et al., "ISO: An RLVR-Native Optimization Stack", arXiv 2607.19331. See docs/merging.md.
Everything runs on the host in float64, where the ridge of 1e-12 is not rounded away.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from rl_lm.merging.arithmetic import mean
from rl_lm.merging.linalg import polar, svd
from rl_lm.merging.tall import condensed
from rl_lm.merging.tensors import Plan, Read, Tensor, check_share
from rl_lm.optim.roles import Role
from rl_lm.types import Array

_RIDGE = 1e-12
_MAX_COEFFICIENT = 1.5
_ROWS = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class Iso:
  """Matrices go through `merge_matrix`, vectors take the mean, and the rest is the base's.

  Attributes:
    keep_ratio: The share of each matrix's leading modes whose movement counts.
  """

  keep_ratio: float = 0.9

  def __post_init__(self) -> None:
    check_share("keep_ratio", self.keep_ratio)

  def plan(self, read: Read) -> Plan:
    coefficients: dict[str, list[float]] = {}

    def merge(tensor: Tensor) -> np.ndarray:
      if not tensor.is_matrix:
        return tensor.moved(mean) if tensor.role is Role.VECTOR else tensor.base
      if tensor.is_unchanged:
        coefficients[tensor.name] = [0.0] * len(tensor.experts)
        return tensor.base
      small, expand = condensed(tensor)
      merged, weights = merge_matrix(small.base, small.experts, keep_ratio=self.keep_ratio)
      coefficients[tensor.name] = weights.tolist()
      return expand(merged)

    return Plan(merge, {"coefficients": coefficients})


def merge_matrix(
  base: Array, experts: Sequence[Array], *, keep_ratio: float = 0.9
) -> tuple[np.ndarray, np.ndarray]:
  """Merges one matrix, given as [out, in]. Returns it in float64, and the coefficients c, [K].

  With base = U S V^T, expert i's frames U_i and V_i, and P the projection on the tangent space:

    a_i, b_i = P_U(U_i - U), P_V(V_i - V), with the trailing modes zeroed
    g_i      = a_i S V^T + U S b_i^T       the first-order change of the weight
    c        = clip(Gram(g)^-1 diag Gram(g), 0, 1.5), which aims to keep each g_i whole
    merged   = polar(U + P_U(sum c_i a_i)) S polar(V + P_V(sum c_i b_i))^T
  """
  check_share("keep_ratio", keep_ratio)
  u, spectrum, v = svd(base)
  kept = max(1, round(keep_ratio * len(spectrum)))
  left, right = map(list, zip(*(_moves(u, v, expert, kept) for expert in experts), strict=True))

  gram = np.zeros((len(experts),) * 2)
  for start in range(0, len(u), _ROWS):  # No g_i of a tall matrix is ever whole.
    rows = slice(start, start + _ROWS)
    effects = [
      (a[rows] * spectrum) @ v.T + (u[rows] * spectrum) @ b.T
      for a, b in zip(left, right, strict=True)
    ]
    gram += [[np.vdot(g, h) for h in effects] for g in effects]
  try:
    weights = np.linalg.solve(gram + _RIDGE * np.eye(len(gram)), np.diag(gram))
  except np.linalg.LinAlgError:
    weights = np.ones(len(gram))
  weights = np.clip(weights, 0, _MAX_COEFFICIENT)
  return _turned(u, left, weights) @ (_turned(v, right, weights) * spectrum).T, weights


def _moves(u: np.ndarray, v: np.ndarray, expert: Array, kept: int) -> tuple[np.ndarray, np.ndarray]:
  """Returns a_i and b_i."""
  a, _, b = svd(expert)
  # An SVD fixes each pair of singular vectors only up to a shared sign.
  signs = np.where(np.einsum("ij,ij->j", u, a) < 0, -1.0, 1.0)
  for frame, move in ((u, a), (v, b)):
    move *= signs
    move -= frame
    _project(frame, move)
    move[:, kept:] = 0
  return a, b


def _turned(frame: np.ndarray, moves: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
  """Returns polar(X + P_X(sum c_i move_i)). It uses up `moves`, to free their memory."""
  total = moves.pop()
  total *= weights[-1]
  while moves:
    total += weights[len(moves) - 1] * moves.pop()
  _project(frame, total)
  total += frame
  return polar(total)


def _project(frame: np.ndarray, move: np.ndarray) -> None:
  """Turns a move Y into Y - X sym(X^T Y), the part of it that keeps the frame X orthonormal."""
  overlap = frame.T @ move
  move -= frame @ ((overlap + overlap.T) / 2)
