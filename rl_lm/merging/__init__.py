"""Merges models that were tuned from one base, and measures how they differ from it."""

from rl_lm.merging.diagnostics import diagnose
from rl_lm.merging.iso import merge_matrix
from rl_lm.merging.methods import METHODS, iso_merge, merge
from rl_lm.merging.spectra import kappa, spectral_drift, spectrum_swap

__all__ = [
  "METHODS",
  "diagnose",
  "iso_merge",
  "kappa",
  "merge",
  "merge_matrix",
  "spectral_drift",
  "spectrum_swap",
]
