"""BERT and RoBERTa encoders, for inference: token ids in, a state for each token out."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from rl_lm.errors import UserError
from rl_lm.model.tensor_files import Stored
from rl_lm.types import PyTree

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")

_ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
  "gelu": functools.partial(nn.gelu, approximate=False),
  "gelu_new": nn.gelu,
  "gelu_pytorch_tanh": nn.gelu,
  "relu": nn.relu,
}
# Our modules, by their names in the files.
_EMBEDDINGS = {
  "words": "word_embeddings",
  "positions": "position_embeddings",
  "segments": "token_type_embeddings",
  "norm": "LayerNorm",
}
_LAYER = {
  "query": "attention.self.query",
  "key": "attention.self.key",
  "value": "attention.self.value",
  "out": "attention.output.dense",
  "attention_norm": "attention.output.LayerNorm",
  "up": "intermediate.dense",
  "down": "output.dense",
  "mlp_norm": "output.LayerNorm",
}


@dataclasses.dataclass(frozen=True)
class BertShape:
  """The dimensions, under the names and with the defaults of transformers' `BertConfig`.

  Attributes:
    first_position: RoBERTa counts positions from just after its padding id.
  """

  vocab_size: int = 30522
  hidden_size: int = 768
  intermediate_size: int = 3072
  num_hidden_layers: int = 12
  num_attention_heads: int = 12
  max_position_embeddings: int = 512
  type_vocab_size: int = 2
  layer_norm_eps: float = 1e-12
  hidden_act: str = "gelu"
  first_position: int = 0

  @classmethod
  def read(cls, name: str, config: Mapping[str, Any]) -> "BertShape":
    """Reads a `config.json`, and refuses what `Bert` would compute wrongly."""
    supported = {
      "model_type": (None, MODEL_TYPES),
      "hidden_act": ("gelu", tuple(_ACTIVATIONS)),
      "position_embedding_type": ("absolute", ("absolute",)),
      "is_decoder": (False, (False,)),
      "auto_map": (None, (None,)),  # Code of its own, under BERT's name.
    }
    for key, (default, allowed) in supported.items():
      if (value := config.get(key, default)) not in allowed:
        raise UserError(
          f"{name} has {key}={value!r}, but an encoder needs {' or '.join(map(str, allowed))} "
          "there. Name another, or run this one in a function of your own (file.py:function)."
        )
    known = {f.name: config[f.name] for f in dataclasses.fields(cls) if f.name in config}
    first = 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1
    return cls(**known, first_position=first)

  @property
  def longest(self) -> int:
    """The most tokens that it has positions for."""
    return self.max_position_embeddings - self.first_position


class _Layer(nn.Module):
  shape: BertShape

  @nn.compact
  def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
    shape, width = self.shape, self.shape.hidden_size
    q, k, v = (
      nn.Dense(width, name=name)(x).reshape(*mask.shape, shape.num_attention_heads, -1)
      for name in ("query", "key", "value")
    )
    attended = nn.dot_product_attention(q, k, v, mask=mask[:, None, None]).reshape(x.shape)
    x = _norm(shape, "attention_norm")(x + nn.Dense(width, name="out")(attended))
    inner = _ACTIVATIONS[shape.hidden_act](nn.Dense(shape.intermediate_size, name="up")(x))
    return _norm(shape, "mlp_norm")(x + nn.Dense(width, name="down")(inner)), None


class Bert(nn.Module):
  """From ids [R, L], padded on the right where `mask` is False, to states [R, L, width]."""

  shape: BertShape

  @nn.compact
  def __call__(self, ids: jax.Array, mask: jax.Array) -> jax.Array:
    shape = self.shape
    table = functools.partial(nn.Embed, features=shape.hidden_size)
    positions = shape.first_position + jnp.arange(ids.shape[1])
    x = table(shape.vocab_size, name="words")(ids)
    x += table(shape.type_vocab_size, name="segments")(jnp.zeros_like(ids))
    x += table(shape.max_position_embeddings, name="positions")(positions[None])
    layers = nn.scan(
      _Layer,
      variable_axes={"params": 0},
      split_rngs={"params": True},
      in_axes=nn.broadcast,
      length=shape.num_hidden_layers,
    )
    return layers(shape, name="layers")(_norm(shape, "norm")(x), mask)[0]


def _norm(shape: BertShape, name: str) -> nn.LayerNorm:
  return nn.LayerNorm(shape.layer_norm_eps, use_fast_variance=False, name=name)


class BertFiles:
  """A model's tensors, once each is known to be there with the right shape.

  Those of a pooler or of a task's head are left out.
  """

  def __init__(self, name: str, shape: BertShape, headers: Mapping[str, Stored]) -> None:
    stored = {_usual_name(tensor): found for tensor, found in headers.items()}
    ids = np.zeros((1, 1), np.int32)
    abstract = jax.eval_shape(lambda: Bert(shape).init(jax.random.key(0), ids, ids == 0))
    self._sources: dict[tuple[str, ...], list[Stored]] = {}
    for path, leaf in traverse_util.flatten_dict(abstract["params"]).items():
      *_, module, kind = path
      if path[0] == "layers":
        modules = [f"encoder.layer.{n}.{_LAYER[module]}" for n in range(leaf.shape[0])]
        size = leaf.shape[1:][::-1]  # The files' matrices are [out, in].
      else:
        modules, size = [f"embeddings.{_EMBEDDINGS[module]}"], leaf.shape
      tensors = [f"{found}.{'bias' if kind == 'bias' else 'weight'}" for found in modules]
      for tensor in tensors:
        if tensor not in stored or stored[tensor].shape != size:
          raise UserError(
            f"{name} has no tensor {tensor} of shape {size}, which its config.json asks for."
          )
        if not stored[tensor].dtype.endswith(("F16", "F32", "F64")):
          raise UserError(f"{name} is quantized ({stored[tensor].dtype}). Name the original.")
      self._sources[path] = [stored[tensor] for tensor in tensors]

  def load(self) -> PyTree:
    """Returns the weights of `Bert`, as float32 on the host."""
    flat = {}
    for path, sources in self._sources.items():
      tensors = [source.read().astype(np.float32) for source in sources]
      flat[path] = np.stack([x.T for x in tensors]) if path[0] == "layers" else tensors[0]
    return traverse_util.unflatten_dict(flat)


def _usual_name(tensor: str) -> str:
  """A model with a head has a prefix, and the oldest files call a norm's weights gamma and beta."""
  tensor = re.sub(r"^(bert|roberta)\.", "", tensor)
  return tensor.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
