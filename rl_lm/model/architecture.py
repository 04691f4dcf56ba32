"""A decoder's dimensions, read from a Hugging Face `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rl_lm.errors import UserError
from rl_lm.model.lora import Lora
from rl_lm.model.rope import Rope, read_rope
from rl_lm.model.senses import Senses, text_config

NO_WINDOW = 2**30

ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_GPT2_PROJECTIONS = ("qkv_proj", "o_proj", "up_proj", "down_proj")

_CLASSES = {
  "gpt2": "GPT2LMHeadModel",
  "llama": "LlamaForCausalLM",
  "mistral": "MistralForCausalLM",
  "qwen2": "Qwen2ForCausalLM",
  "qwen3": "Qwen3ForCausalLM",
  "qwen3_moe": "Qwen3MoeForCausalLM",
}
_SIZES = (
  *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
  *("num_attention_heads", "max_position_embeddings"),
)
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim", "sliding_window")
_MOST_LAYERS, _MOST_EXPERTS, _WIDEST_HEAD = 4096, 4096, 2**16
# The values that the decoder computes, by key. The first is the default.
_GPT2_SETTINGS = {
  "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
  "scale_attn_weights": (True,),
  "scale_attn_by_inverse_layer_idx": (False,),
  "add_cross_attention": (False,),
}


@dataclasses.dataclass(frozen=True)
class Architecture:
  """What the decoder needs to know.

  Attributes:
    mlp_width: The hidden units of the MLP, or of each expert.
    windows: How far back each layer attends.
    experts: How many MLPs each layer's router chooses from, or 0 for a dense model.
    active_experts: How many it chooses for a token.
    norm_routing: Whether their weights are scaled to add up to 1.
    gpt2: Whether it has GPT-2's parts: learned positions, LayerNorm, one projection for queries,
      keys and values, and GELU with no gate.
    projectors: Each sense whose encoder is another model's, with the width of its vectors.
  """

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
  experts: int = 0
  active_experts: int = 0
  norm_routing: bool = False
  gpt2: bool = False
  projectors: tuple[tuple[str, int], ...] = ()
  lora: Lora = dataclasses.field(default_factory=Lora)

  @property
  def projections(self) -> tuple[str, ...]:
    """The products in a layer that every token goes through."""
    if self.gpt2:
      return _GPT2_PROJECTIONS
    return ATTENTION_PROJECTIONS + (() if self.experts else MLP_PROJECTIONS)

  def check_fits(self, what: str, prompt: int, response: int) -> None:
    """Refuses these counts of tokens if they would read past the end of learned positions."""
    if self.gpt2 and prompt + response - 1 > self.context_length:  # The last token is never read.
      raise UserError(
        f"{what} has a prompt of {prompt} tokens and a response of {response}, but the model has "
        f"only {self.context_length} positions. Shorten them, or use a model with a longer context."
      )


def read_architecture(config: Mapping[str, Any]) -> Architecture:
  """Reads a parsed `config.json`, refusing anything that the decoder would compute wrongly."""
  try:
    arch = _decoder(text_config(config))
    return dataclasses.replace(arch, projectors=Senses.read(config).projectors)
  except UserError:
    raise
  except KeyError as error:
    raise UserError(f"The model's config.json lacks {error}. Fetch it again.") from None
  except (TypeError, ValueError, ArithmeticError) as error:
    raise UserError(f"The model's config.json has a bad value ({error}). Fetch it again.") from None


def _decoder(config: Mapping[str, Any]) -> Architecture:
  family = _supported_family(config)
  if family == "gpt2":
    return _gpt2(config)
  _check_sizes(config)
  arch = _architecture(config, family)
  return _with_experts(arch, config) if family == "qwen3_moe" else arch


def _check_sizes(config: Mapping[str, Any]) -> None:
  for key in (*_SIZES, *filter(config.get, _OPTIONAL_SIZES)):
    _size(config, key, _MOST_LAYERS if key == "num_hidden_layers" else NO_WINDOW)


def _size(config: Mapping[str, Any], key: str, most: int = NO_WINDOW) -> int:
  if type(config[key]) is not int or not 1 <= config[key] <= most:
    raise ValueError(f"{key} is {config[key]!r}, not a whole number from 1 to {most}")
  return config[key]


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
  attention_bias = family in ("llama", "qwen3", "qwen3_moe") and bool(config.get("attention_bias"))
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
    qk_norm=family in ("qwen3", "qwen3_moe"),
    qkv_bias=attention_bias or family == "qwen2",
    output_bias=attention_bias,
    mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
  )


def _gpt2(config: Mapping[str, Any]) -> Architecture:
  for key, known in _GPT2_SETTINGS.items():
    if config.get(key, known[0]) not in known:
      raise UserError(f"The model's {key} is {config[key]!r}; only {known[0]} is supported.")
  width, heads = _size(config, "n_embd"), _size(config, "n_head")
  if width % heads:
    raise ValueError(f"n_head ({heads}) does not divide n_embd ({width})")
  as_llama = {
    "vocab_size": _size(config, "vocab_size"),
    "hidden_size": width,
    "intermediate_size": _size(config, "n_inner") if config.get("n_inner") else 4 * width,
    "num_hidden_layers": _size(config, "n_layer", _MOST_LAYERS),
    "num_attention_heads": heads,
    "max_position_embeddings": _size(config, "n_positions"),
    "rms_norm_eps": config.get("layer_norm_epsilon", 1e-5),
    "tie_word_embeddings": config.get("tie_word_embeddings", True),
    "attention_bias": True,
    "mlp_bias": True,
  }
  arch = _architecture(as_llama, "llama")
  return dataclasses.replace(arch, gpt2=True, rope=Rope((0.0,) * (arch.head_dim // 2)))


def _with_experts(arch: Architecture, config: Mapping[str, Any]) -> Architecture:
  for key, uniform in (("mlp_only_layers", []), ("decoder_sparse_step", 1)):
    if config.get(key) not in (None, uniform):
      raise UserError(
        f"The model's {key} is {config[key]!r}, so it mixes dense layers with expert ones, which "
        "is not supported. Choose a model that has experts in every layer."
      )
  # transformers 5 writes the second name.
  key = "num_local_experts" if "num_local_experts" in config else "num_experts"
  experts = _size(config, key, _MOST_EXPERTS)
  return dataclasses.replace(
    arch,
    mlp_width=_size(config, "moe_intermediate_size"),
    experts=experts,
    active_experts=_size(config, "num_experts_per_tok", experts),
    norm_routing=bool(config.get("norm_topk_prob")),
  )


def _supported_family(config: Mapping[str, Any]) -> str:
  family = config.get("model_type", "")
  classes = config.get("architectures") or [_CLASSES.get(family, family)]
  if _CLASSES.get(family) not in classes:
    raise UserError(
      f"The architecture {', '.join(classes)} (model_type {family!r}) is not supported. "
      f"Choose a model that is one of: {', '.join(_CLASSES.values())}, "
      "Idefics3ForConditionalGeneration."
    )
  if config.get("quantization_config"):
    raise UserError("The model is quantized. Use its float32, bfloat16 or float16 version.")
  if config.get("hidden_act", "silu") != "silu":
    raise UserError(f"The model's hidden_act is {config['hidden_act']!r}; only silu is supported.")
  return family


def _windows(config: Mapping[str, Any], family: str) -> tuple[int, ...]:
  layers = range(config["num_hidden_layers"])
  window = config.get("sliding_window", 4096) or NO_WINDOW
  if family == "mistral" or (family == "qwen3_moe" and config.get("use_sliding_window")):
    return tuple(window for _ in layers)
  if family == "llama" or not config.get("use_sliding_window"):
    return tuple(NO_WINDOW for _ in layers)
  if kinds := config.get("layer_types"):
    if len(kinds) != len(layers):
      raise ValueError(f"layer_types has {len(kinds)} entries for {len(layers)} layers")
    return tuple(window if kind == "sliding_attention" else NO_WINDOW for kind in kinds)
  return tuple(window if i >= config.get("max_window_layers", 28) else NO_WINDOW for i in layers)
