"""ISO-Merger: adds up how the experts turned the base's singular vectors, and keeps its spectrum.

Zhu et al., "ISO: An RLVR-Native Optimization Stack", arXiv 2607.19331. See docs/iso.md.
Everything runs on the host in float64, where the ridge of 1e-12 is not rounded away.
"""

from collections.abc import Sequence

import jax
import numpy as np

from rl_lm.optim.roles import Parameter, Role, describe, path_name
from rl_lm.types import Array, PyTree

_RIDGE = 1e-12
_MAX_COEFFICIENT = 1.5


def iso_merge(base: PyTree, experts: Sequence[PyTree], *, keep_ratio: float = 0.9) -> PyTree:
  """Merges experts that were tuned from `base`, without data.

  Kernels [*layers, in, out], embeddings [vocabulary, width] and heads go through `merge_matrix`,
  layer by layer. Norm scales and biases, stacked or not, become the experts' mean. Anything else
  is copied from the base.

  Args:
    base: A tree of arrays, or a single array.
    experts: One or more trees with the base's structure and shapes.
    keep_ratio: The share of each matrix's leading modes whose movement counts.

  Returns:
    A tree of NumPy arrays with the base's structure and dtypes.

  Raises:
    ValueError: If there is no expert, a tree doesn't fit the base, or a weight is not finite.
  """
  if not isinstance(experts, Sequence) or not experts:
    raise ValueError("experts must be a list of one or more trees shaped like the base.")
  for index, expert in enumerate(experts):
    _check_fits(base, expert, f"Expert {index}")

  def merge_leaf(about: Parameter, weight: Array, *tuned: Array) -> np.ndarray:
    weight = np.asarray(weight)
    if about.role is Role.OTHER:
      return weight.copy()
    arrays = [weight, *map(np.asarray, tuned)]
    for index, array in enumerate(arrays):
      if not np.isfinite(array).all():
        owner = f"Expert {index - 1}" if index else "The base"
        raise ValueError(f"{owner} has NaN or infinity in {about.name!r}.")
    if about.role is Role.VECTOR:
      return np.mean([x.astype(np.float64) for x in arrays[1:]], axis=0).astype(weight.dtype)

    merged = np.empty(about.matrix_shape, weight.dtype)
    stacks = [merged, *(x.reshape(merged.shape) for x in arrays)]
    # An embedding has its output side, the vocabulary, first. A kernel has it last.
    if about.role is Role.KERNEL or about.name.endswith("kernel"):
      stacks = [x.swapaxes(-1, -2) for x in stacks]
    for layer in np.ndindex(merged.shape[:-2]):
      out, first, *others = (x[layer] for x in stacks)
      out[...], _ = merge_matrix(first, others, keep_ratio=keep_ratio)
    return merged.reshape(weight.shape)

  return jax.tree.map(merge_leaf, describe(base), base, *experts)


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
  if not 0 < keep_ratio <= 1:
    raise ValueError(f"keep_ratio must be above 0 and at most 1, got {keep_ratio}.")
  u, spectrum, v = _svd(base)
  kept = np.arange(len(spectrum)) < max(1, round(keep_ratio * len(spectrum)))

  left, right, effects = [], [], []
  for expert in experts:
    expert_u, _, expert_v = _svd(expert)
    # An SVD fixes each pair of singular vectors only up to a shared sign.
    signs = np.where(np.sum(u * expert_u, axis=0) < 0, -1, 1)
    a, b = _tangent(u, expert_u * signs - u) * kept, _tangent(v, expert_v * signs - v) * kept
    left.append(a)
    right.append(b)
    effects.append((a * spectrum) @ v.T + (u * spectrum) @ b.T)

  gram = np.array([[np.vdot(g, h) for h in effects] for g in effects])
  try:
    weights = np.linalg.solve(gram + _RIDGE * np.eye(len(gram)), np.diag(gram))
  except np.linalg.LinAlgError:
    weights = np.ones(len(gram))
  weights = np.clip(weights, 0, _MAX_COEFFICIENT)

  def turned(frame: np.ndarray, moves: list[np.ndarray]) -> np.ndarray:
    total = np.tensordot(weights, moves, axes=1)
    p, _, q = _svd(frame + _tangent(frame, total))
    return p @ q.T

  return (turned(u, left) * spectrum) @ turned(v, right).T, weights


def _svd(matrix: Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
  u, spectrum, vt = np.linalg.svd(np.asarray(matrix, np.float64), full_matrices=False)
  return u, spectrum, vt.T


def _tangent(frame: np.ndarray, move: np.ndarray) -> np.ndarray:
  """Returns Y - X sym(X^T Y), the part of a move Y that keeps the frame X orthonormal."""
  overlap = frame.T @ move
  return move - frame @ ((overlap + overlap.T) / 2)


def _check_fits(base: PyTree, expert: PyTree, owner: str) -> None:
  wanted, found = (
    {path_name(path): np.shape(x) for path, x in jax.tree.leaves_with_path(tree)}
    for tree in (base, expert)
  )
  for name, shape in wanted.items():
    if name not in found:
      raise ValueError(f"{owner} lacks {name!r}, which the base has.")
    if found[name] != shape:
      raise ValueError(f"{owner} has shape {found[name]} at {name!r}, but the base has {shape}.")
  if extra := sorted(found.keys() - wanted.keys()):
    raise ValueError(f"{owner} has {extra[0]!r}, which the base lacks.")
  if len({jax.tree.structure(expert), jax.tree.structure(base)}) > 1:
    raise ValueError(f"{owner} holds the base's arrays in other kinds of container.")
