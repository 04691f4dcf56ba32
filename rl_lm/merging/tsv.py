"""TSV: keeps the leading singular vectors of each task matrix, and makes them orthogonal."""

import dataclasses

import numpy as np

from rl_lm.merging.arithmetic import Scaled, mean
from rl_lm.merging.linalg import nonzero_svd, polar
from rl_lm.merging.tall import condensed
from rl_lm.merging.tensors import Plan, Read, Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tsv(Scaled):
  """Task singular vectors.

  Each of K experts gives the first min(m, n) // K modes of its task matrix. Side by side they are
  U, S and V, and the merged task matrix is polar(U) S polar(V)^T. Other tensors take the mean, as
  does a matrix with fewer modes than there are experts.
  """

  def plan(self, read: Read) -> Plan:
    return Plan(self._merge, {})

  def _merge(self, tensor: Tensor) -> np.ndarray:
    if not (tensor.is_matrix and (kept := min(tensor.base.shape) // len(tensor.experts))):
      return tensor.moved(mean, self.scale)
    if tensor.is_unchanged:
      return tensor.base
    small, expand = condensed(tensor)

    def leading(expert: np.ndarray) -> list[np.ndarray]:
      modes = nonzero_svd(np.subtract(expert, small.base, dtype=np.float64))
      return [part[..., :kept].copy() for part in modes]

    u, spectrum, v = map(np.hstack, zip(*map(leading, small.experts), strict=True))
    return expand(small.base + polar(u) @ (polar(v) * (self.scale * spectrum)).T)
