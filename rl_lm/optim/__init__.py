"""Optimizers as optax transformations: ISO round any inner one, AdamW, Muon and schedules."""

from rl_lm.optim.drift import iso_metrics, spectrum_drift
from rl_lm.optim.iso import Frames, IsoState, isospectral
from rl_lm.optim.optimizers import OPTIMIZERS, make_optimizer
from rl_lm.optim.schedules import DECAYS, make_schedule
from rl_lm.optim.spreading import sharded_as

__all__ = [
  "DECAYS",
  "OPTIMIZERS",
  "Frames",
  "IsoState",
  "iso_metrics",
  "isospectral",
  "make_optimizer",
  "make_schedule",
  "sharded_as",
  "spectrum_drift",
]
