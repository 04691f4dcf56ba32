"""What Hugging Face calls each tensor of the decoder's tree."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from rl_lm.types import PyTree

# (a leaf's path, the tensor's layer and expert as far as it has them) -> its name.
Naming: TypeAlias = Callable[[tuple[str, ...], Sequence[int]], str]

# Ours alone: transformers loads the rest of such a model, and warns of these.
PROJECTORS = {"image_embed": "image_projector", "audio_embed": "audio_projector"}
GPT2_MODULES = {
  **PROJECTORS,
  "embed": "transformer.wte",
  "position_embed": "transformer.wpe",
  "input_layernorm": "ln_1",
  "qkv_proj": "attn.c_attn",
  "o_proj": "attn.c_proj",
  "post_attention_layernorm": "ln_2",
  "up_proj": "mlp.c_fc",
  "down_proj": "mlp.c_proj",
  "norm": "transformer.ln_f",
  "lm_head": "lm_head",
  "score": "score",
}
_OUTER_MODULES = {
  **PROJECTORS,
  "embed": "model.embed_tokens",
  "norm": "model.norm",
  "lm_head": "lm_head",
  "score": "score",
}
_SUFFIXES = {"bias": "bias", "lora_a": "lora_A.weight", "lora_b": "lora_B.weight"}


def naming_of(params: PyTree) -> Naming:
  """Returns the naming of the family that a whole model's tree belongs to."""
  return _gpt2_name if "position_embed" in params else _llama_name


def _llama_name(path: tuple[str, ...], index: Sequence[int]) -> str:
  *_, module, kind = path
  suffix = _SUFFIXES.get(kind, "weight")
  if not index:
    return f"{_OUTER_MODULES[module]}.{suffix}"
  if "experts" in path:
    module = f"mlp.experts.{index[1]}.{module}"
  elif module == "router":
    module = "mlp.gate"
  elif module in ("gate_proj", "up_proj", "down_proj"):
    module = f"mlp.{module}"
  elif not module.endswith("layernorm"):
    module = f"self_attn.{module}"
  return f"model.layers.{index[0]}.{module}.{suffix}"


def _gpt2_name(path: tuple[str, ...], index: Sequence[int]) -> str:
  *_, module, kind = path
  layer = f"transformer.h.{index[0]}." if index else ""
  return f"{layer}{GPT2_MODULES[module]}.{_SUFFIXES.get(kind, 'weight')}"
