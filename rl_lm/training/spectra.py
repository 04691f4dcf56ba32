"""Hooks that follow the weights' singular values during RL, whatever the optimizer."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from rl_lm import hosts
from rl_lm.checkpoints import files, sharing
from rl_lm.optim import iso_metrics, spectrum_drift
from rl_lm.rollout.seams import Handle
from rl_lm.types import PyTree

# Projections, each with the depth at which it is taken: 0 is the first layer and 1 the last.
_WATCHED = {"qkv_proj": 0.0, "q_proj": 0.0, "v_proj": 0.5, "o_proj": 1.0, "down_proj": 0.5}


def log_iso(run: Handle, metrics: Mapping[str, float]) -> dict[str, float]:
  """Returns what an isospectral optimizer knows of its last step. Any other gives nothing."""
  found = (iso_metrics(state) for state in run.optimizer_states.values())
  return {name: float(value) for own in found for name, value in own.items()}


@dataclasses.dataclass(frozen=True)
class MeasureSpectrum:
  """A hook that saves spectra now and then and at the end. Under ISO it also logs their drift."""

  folder: Path
  every: int
  last_step: int

  def __call__(self, run: Handle, metrics: Mapping[str, float]) -> dict[str, float] | None:
    if run.step % self.every and run.step != self.last_step:
      return None
    save_spectra(run, self.folder)
    if "iso_drift_estimate" not in metrics:
      return None
    drift = spectrum_drift(run.params["policy"], run.optimizer_states["policy"])
    return {"spectrum_drift": float(drift)}


def save_spectra(run: Handle, folder: Path) -> None:
  """Writes `spectra-STEP.json`: each watched matrix's singular values, largest first."""
  layers, spectra = run.params["policy"]["layers"], {}
  for name, depth in _WATCHED.items():
    dense = name in layers
    if not dense and name not in layers.get("experts", ()):
      continue
    module = layers[name] if dense else layers["experts"][name]
    layer = round(depth * (len(module["kernel"]) - 1))
    index = (layer,) if dense else (layer, 0)
    # One matrix at a time, so that no device holds much more than its shards.
    parts = {kind: hosts.fetch(x[index]) for kind, x in module.items() if kind != "bias"}
    label = f"layer {layer} {name}" if dense else f"layer {layer} expert 0 {name}"
    spectra[label] = sharing.first(functools.partial(_singular_values, parts))
  files.write_json(folder / f"spectra-{run.step}.json", spectra)


def _singular_values(parts: PyTree) -> list[float]:
  matrix = parts["kernel"].astype(np.float64)
  if "lora_a" in parts:
    matrix += parts["scale"] * (parts["lora_a"].astype(np.float64) @ parts["lora_b"])
  if not np.isfinite(matrix).all():
    return []
  # In float64, the Gram matrix gives them more finely than float32 holds them, and sooner.
  gram = matrix @ matrix.T if len(matrix) < len(matrix.T) else matrix.T @ matrix
  return [float(f"{x:.9g}") for x in np.sqrt(np.linalg.eigvalsh(gram).clip(0))[::-1]]
