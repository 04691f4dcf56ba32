"""Rotary position embeddings, with the scalings that Hugging Face configs describe."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rl_lm.errors import UserError, choose


class Rope(NamedTuple):
  """Radians per position for each pair of channels, and a factor on the rotated vectors."""

  frequencies: tuple[float, ...]
  amplitude: float = 1.0

  def rotation(self, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns cosines and sines [..., 1, head_dim / 2] in float32.

    bfloat16 would not do: it cannot tell position 256 from 257.
    """
    angles = positions[..., None, None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
    return self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)


def rotate(x: jax.Array, rotation: tuple[jax.Array, jax.Array]) -> jax.Array:
  """Rotates `x` [..., heads, head_dim], pairing each channel with the one half a head away."""
  cos, sin = rotation
  first, second = jnp.split(x, 2, axis=-1)
  rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
  return rotated.astype(x.dtype)


def read_rope(config: Mapping[str, Any], head_dim: int) -> Rope:
  """Reads a `config.json` in the layout of transformers 4 or 5."""
  settings = {
    "rope_theta": config.get("rope_theta", 10_000.0),
    "partial_rotary_factor": config.get("partial_rotary_factor"),
    "original_max_position_embeddings": config.get("max_position_embeddings"),
    **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
  }
  settings = {key: value for key, value in settings.items() if value is not None}
  if settings.get("partial_rotary_factor", 1) != 1:
    raise UserError("The model has a partial_rotary_factor. Choose one that rotates whole heads.")
  for key in ("rope_theta", "factor"):
    if not 0 < float(settings.get(key, 1)) < math.inf:
      raise ValueError(f"RoPE's {key} is {settings[key]}")
  kind = str(settings.get("rope_type") or settings.get("type") or "default")
  scale = choose("The RoPE type in config.json", kind, _SCALINGS)
  frequencies = float(settings["rope_theta"]) ** (-np.arange(0, head_dim, 2) / head_dim)
  slowed_share, amplitude = scale(frequencies, settings)
  frequencies *= 1 - slowed_share + slowed_share / settings.get("factor", 1.0)
  if not np.isfinite([*frequencies, float(amplitude)]).all():
    raise ValueError("RoPE's settings give no finite rotation")
  return Rope(tuple(frequencies.tolist()), float(amplitude))


# Each scaling says how far each frequency goes towards being `factor` times slower, from 0 to 1.


def _llama3(frequencies: np.ndarray, settings: Mapping[str, Any]) -> tuple[np.ndarray, float]:
  turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
  return np.interp(turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [1, 0]), 1.0


def _yarn(frequencies: np.ndarray, settings: Mapping[str, Any]) -> tuple[np.ndarray, float]:
  def pair_that_turns(times: float) -> float:
    period = settings["original_max_position_embeddings"] / times
    return len(frequencies) * math.log(period / (2 * math.pi), settings["rope_theta"])

  def gain(weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(settings["factor"], 1))

  fast = pair_that_turns(settings.get("beta_fast", 32))
  slow = pair_that_turns(settings.get("beta_slow", 1))
  if settings.get("truncate", True):
    fast, slow = math.floor(fast), math.ceil(slow)
  ends = [max(fast, 0), min(slow, 2 * len(frequencies) - 1)]
  amplitude = gain(1)
  if settings.get("mscale") and settings.get("mscale_all_dim"):
    amplitude = gain(settings["mscale"]) / gain(settings["mscale_all_dim"])
  slowed_share = np.interp(np.arange(len(frequencies)), ends, [0, 1])
  return slowed_share, settings.get("attention_factor", amplitude)


_SCALINGS = {
  "default": lambda frequencies, settings: (np.zeros_like(frequencies), 1.0),
  "linear": lambda frequencies, settings: (np.ones_like(frequencies), 1.0),
  "llama3": _llama3,
  "yarn": _yarn,
}
