"""The dimensions of the models that the shipped configs name, so that a plan needs no download."""

from typing import Any

from rl_lm.model.architecture import Architecture, read_architecture
from rl_lm.model.hub import fetch, read_json


def _qwen3(
  layers: int, width: int, mlp_width: int, heads: int, tied: bool, context: int
) -> dict[str, Any]:
  return {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": width,
    "intermediate_size": mlp_width,
    "num_hidden_layers": layers,
    "num_attention_heads": heads,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": context,
    "rope_theta": 1e6,
    "tie_word_embeddings": tied,
  }


_QWEN3_SIZES = {
  "0.6B": (28, 1024, 3072, 16, True),
  "1.7B": (28, 2048, 6144, 16, True),
  "4B": (36, 2560, 9728, 32, True),
  "8B": (36, 4096, 12_288, 32, False),
}

# By hub id, as a `config.json` would have them.
PRESETS = {
  f"Qwen/Qwen3-{size}{kind}": _qwen3(*dimensions, context)
  for size, dimensions in _QWEN3_SIZES.items()
  for kind, context in (("", 40_960), ("-Base", 32_768))
}


def architecture_of(name: str) -> Architecture:
  """Returns a preset, or reads the `config.json` of a folder or hub id, and no other file."""
  config = PRESETS.get(name) or read_json(fetch(name, ["config.json"]) / "config.json")
  return read_architecture(config)
