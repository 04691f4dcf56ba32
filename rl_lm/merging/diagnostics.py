"""Measures each expert's update, and how those of each pair conflict. See docs/merging.md."""

import collections
import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rl_lm.merging.linalg import svd
from rl_lm.merging.spectra import measure_spectrum
from rl_lm.merging.tall import condensed
from rl_lm.merging.tensors import Tensor, check_number
from rl_lm.merging.trees import Trees
from rl_lm.types import PyTree


def diagnose(
  base: PyTree, experts: Sequence[PyTree], *, threshold: float = 1e-5, spectra: bool = True
) -> dict[str, Any]:
  """Runs `Diagnostics` on trees, read as `merge` reads them."""
  return Diagnostics(threshold=threshold, spectra=spectra).measure(Trees(base, experts).read())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Diagnostics:
  """What to measure.

  Attributes:
    threshold: An entry has changed if it moved by more than this.
    spectra: Whether to measure `spectral_drift` and `kappa`, which take nearly all of the time.
  """

  threshold: float = 1e-5
  spectra: bool = True

  def __post_init__(self) -> None:
    check_number("threshold", self.threshold, "0 or more", lambda x: x >= 0)
    if not isinstance(self.spectra, bool):
      raise ValueError(f"The option spectra is {self.spectra!r}, but must be true or false.")

  def measure(self, tensors: Iterable[Tensor]) -> dict[str, Any]:
    """Returns JSON values, with None for a ratio that has no denominator. With t = expert - base:

    experts: for each one,
      update_norm, relative_norm   |t|, and that over |base|
      changed_share                the share of entries with |t| > threshold
      spectral_drift, kappa        medians over the matrices that changed
      matrices                     by name, those two and the update's norm for each of them
    pairs: for each two, with C = t_i * t_j entry by entry,
      experts                      [i, j]
      conflict_norm                the norm of the entries of C below 0
      conflict_rate                the share of entries with C < 0
      cosine, scale_free_conflict  the sum of C, and the conflict norm, over |t_i| |t_j|
    """
    sums: dict[Any, float] = collections.defaultdict(float)
    matrices: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    count = 0
    for tensor in tensors:
      count = len(tensor.experts)
      self._add(tensor, sums)
      if self.spectra and tensor.is_matrix:
        for index, measures in _spectra(tensor).items():
          matrices[index][tensor.name] = measures
    norms = [math.sqrt(sums["squares", i]) for i in range(count)]
    experts = [
      {
        "update_norm": norms[i],
        "relative_norm": _ratio(norms[i], math.sqrt(sums["base"])),
        "changed_share": _ratio(sums["changed", i], sums["entries"]),
        "spectral_drift": _median(matrices[i], "spectral_drift"),
        "kappa": _median(matrices[i], "kappa"),
        "matrices": matrices[i],
      }
      for i in range(count)
    ]
    pairs = [
      {
        "experts": [i, j],
        "conflict_norm": (conflict := math.sqrt(sums["conflict", i, j])),
        "conflict_rate": _ratio(sums["opposed", i, j], sums["entries"]),
        "cosine": _ratio(sums["product", i, j], norms[i] * norms[j]),
        "scale_free_conflict": _ratio(conflict, norms[i] * norms[j]),
      }
      for i, j in itertools.combinations(range(count), 2)
    ]
    return {"experts": experts, "pairs": pairs}

  def _add(self, tensor: Tensor, sums: dict[Any, float]) -> None:
    base = tensor.base.ravel()
    sums["entries"] += base.size
    sums["base"] += float(np.einsum("i,i", base, base, dtype=np.float64))
    for block in tensor.task_vectors():
      moves = block.astype(np.float64)  # The conflict norm adds up fourth powers.
      for i, move in enumerate(moves):
        sums["squares", i] += float(move @ move)
        sums["changed", i] += int(np.count_nonzero(np.abs(block[i]) > self.threshold))
      for i, j in itertools.combinations(range(len(moves)), 2):
        opposed = np.minimum(moves[i] * moves[j], 0)
        sums["product", i, j] += float(moves[i] @ moves[j])
        sums["conflict", i, j] += float(opposed @ opposed)
        sums["opposed", i, j] += int(np.count_nonzero(opposed < 0))


def _spectra(tensor: Tensor) -> dict[int, dict[str, float]]:
  changed = [i for i, x in enumerate(tensor.experts) if not np.array_equal(x, tensor.base)]
  if not changed:
    return {}
  small, _ = condensed(tensor)
  modes, length = svd(small.base), max(tensor.base.shape)
  return {i: measure_spectrum(modes, small.base, small.experts[i], length) for i in changed}


def _median(matrices: dict[str, Any], key: str) -> float | None:
  return statistics.median(each[key] for each in matrices.values()) if matrices else None


def _ratio(part: float, whole: float) -> float | None:
  return part / whole if whole else None
