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
_SIZES = (
  *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
  *("num_attention_heads", "max_position_embeddings"),
)
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim", "sliding_window")
_MOST_LAYERS, _WIDEST_HEAD = 4096, 2**16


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
  try:
    family = _supported_family(config)
    _check_sizes(config)
    return _architecture(config, family)
  except UserError:
    raise
  except KeyError as error:
    raise UserError(f"The model's config.json lacks {error}. Fetch it again.") from None
  except (TypeError, ValueError, ArithmeticError) as error:
    raise UserError(f"The model's config.json has a bad value ({error}). Fetch it again.") from None


def _check_sizes(config: Mapping[str, Any]) -> None:
  for key in (*_SIZES, *filter(config.get, _OPTIONAL_SIZES)):
    most = _MOST_LAYERS if key == "num_hidden_layers" else NO_WINDOW
    if type(config[key]) is not int or not 1 <= config[key] <= most:
      raise ValueError(f"{key} is {config[key]!r}, not a whole number from 1 to {most}")


def _architecture(config: Mapping[str, Any], family: str) -> Architecture:
  width, heads = config["hidden_size"], config["num_attention_heads"]
  kv_heads = config.get("num_key_value_heads") or heads
  head_dim = config.get("head_dim") or (128 if family == "qwen3" else width // heads)
  norm_eps = float(config.get("rms_norm_eps", 1e-6))
  if heads % kv_heads:
    raise ValueError(f"num_key_value_heads ({kv_heads}) does not divide the {heads} heads")
  if head_dim % 2 or not 0 < head_dim <= _WIDEST_HEAD:
    raise ValueError(f"head_dim is {head_dim}, not an even number from 2 to {_WIDEST_HEAD}")
  if not 0 <= norm_eps < 1:
    raise ValueError(f"rms_norm_eps is {norm_eps}")
  attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
  return Architecture(
    vocab_size=config["vocab_size"],
    width=width,
    mlp_width=config["intermediate_size"],
    layers=config["num_hidden_layers"],
    heads=heads,
    kv_heads=kv_heads,
    head_dim=head_dim,
    context_length=config["max_position_embeddings"],
    norm_eps=norm_eps,
    rope=read_rope(config, head_dim),
    windows=_windows(config, family),
    tied_head=bool(config.get("tie_word_embeddings")),
    qk_norm=family == "qwen3",
    qkv_bias=attention_bias or family == "qwen2",
    output_bias=attention_bias,
    mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
  )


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
    if len(kinds) != len(layers):
      raise ValueError(f"layer_types has {len(kinds)} entries for {len(layers)} layers")
    return tuple(window if kind == "sliding_attention" else NO_WINDOW for kind in kinds)
  return tuple(window if i >= config.get("max_window_layers", 28) else NO_WINDOW for i in layers)
