"""A decoder's dimensions, read from a Hugging Face `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rl_lm.errors import UserError
from rl_lm.model.rope import Rope, read_rope

NO_WINDOW = 2**30

_CLASSES = {
  "llama": "LlamaForCausalLM",
  "mistral": "MistralForCausalLM",
  "qwen2": "Qwen2ForCausalLM",
  "qwen3": "Qwen3ForCausalLM",
}


@dataclasses.dataclass(frozen=True)
class Architecture:
  """What the decoder needs to know. `windows` holds how far back each layer attends."""

  vocab_size: int
  width: int
  mlp_width: int
  layers: int
  heads: int
  kv_heads: int
  head_dim: int
  context_length: int
  norm_eps: float
  rope: Rope
  windows: tuple[int, ...]
  tied_head: bool
  qk_norm: bool
  qkv_bias: bool
  output_bias: bool
  mlp_bias: bool


def read_architecture(config: Mapping[str, Any]) -> Architecture:
  """Reads a parsed `config.json`, refusing anything that the decoder would compute wrongly."""
  family = _supported_family(config)
  attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
  try:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or (128 if family == "qwen3" else width // heads)
    return Architecture(
      vocab_size=config["vocab_size"],
      width=width,
      mlp_width=config["intermediate_size"],
      layers=config["num_hidden_layers"],
      heads=heads,
      kv_heads=config.get("num_key_value_heads") or heads,
      head_dim=head_dim,
      context_length=config["max_position_embeddings"],
      norm_eps=config.get("rms_norm_eps", 1e-6),
      rope=read_rope(config, head_dim),
      windows=_windows(config, family),
      tied_head=bool(config.get("tie_word_embeddings")),
      qk_norm=family == "qwen3",
      qkv_bias=attention_bias or family == "qwen2",
      output_bias=attention_bias,
      mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
    )
  except KeyError as error:
    raise UserError(f"The model's config.json lacks {error}.") from None


def _supported_family(config: Mapping[str, Any]) -> str:
  family = config.get("model_type", "")
  classes = config.get("architectures") or [_CLASSES.get(family, family)]
  if _CLASSES.get(family) not in classes:
    raise UserError(
      f"The architecture {', '.join(classes)} (model_type {family!r}) is not supported. "
      f"Choose a model that is one of: {', '.join(_CLASSES.values())}."
    )
  if config.get("quantization_config"):
    raise UserError("The model is quantized. Use its float32, bfloat16 or float16 version.")
  if config.get("hidden_act", "silu") != "silu":
    raise UserError(f"The model's hidden_act is {config['hidden_act']!r}; only silu is supported.")
  return family


def _windows(config: Mapping[str, Any], family: str) -> tuple[int, ...]:
  layers = range(config["num_hidden_layers"])
  window = config.get("sliding_window", 4096) or NO_WINDOW
  if family == "mistral":
    return tuple(window for _ in layers)
  if family == "llama" or not config.get("use_sliding_window"):
    return tuple(NO_WINDOW for _ in layers)
  if kinds := config.get("layer_types"):
    return tuple(window if kind == "sliding_attention" else NO_WINDOW for kind in kinds)
  return tuple(window if i >= config.get("max_window_layers", 28) else NO_WINDOW for i in layers)
