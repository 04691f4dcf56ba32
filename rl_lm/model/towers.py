"""Frozen encoders of images and sound: Idefics3's SigLIP with its connector, and Whisper's.

Modules are named as in Hugging Face's files, where every tensor is the transpose of ours.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from rl_lm.errors import UserError
from rl_lm.model.tensor_files import Stored
from rl_lm.types import PyTree

_ACTIVATIONS: Mapping[str, Callable[[jax.Array], jax.Array]] = {
  "gelu": functools.partial(nn.gelu, approximate=False),
  "gelu_pytorch_tanh": nn.gelu,
}


@dataclasses.dataclass(frozen=True)
class Stack:
  """The dimensions of a tower's transformer."""

  width: int
  mlp_width: int
  layers: int
  heads: int
  activation: str = "gelu"
  norm_eps: float = 1e-5

  def __post_init__(self) -> None:
    if self.activation not in _ACTIVATIONS:
      raise ValueError(f"the activation {self.activation!r} is not supported")

  def norm(self, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(self.norm_eps, use_fast_variance=False, name=name)


class _Layer(nn.Module):
  """Attention over all positions and an MLP, each after a norm."""

  stack: Stack
  norms: tuple[str, str]
  mlp: str
  key_bias: bool

  @nn.compact
  def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
    stack, dense = self.stack, functools.partial(nn.Dense, self.stack.width)
    h = stack.norm(self.norms[0])(x)
    q, k, v = (
      dense(self.key_bias or part != "k", name=f"self_attn.{part}_proj")(h)
      .reshape(len(x), stack.heads, -1)
      .swapaxes(0, 1)
      for part in "qkv"
    )

    def head(qkv: tuple[jax.Array, ...]) -> jax.Array:  # One at a time keeps the scores in cache.
      return nn.softmax(qkv[0] @ qkv[1].T * q.shape[-1] ** -0.5) @ qkv[2]

    attended = jax.lax.map(head, (q, k, v)).swapaxes(0, 1).reshape(x.shape)
    x += dense(name="self_attn.out_proj")(attended)
    h = nn.Dense(stack.mlp_width, name=f"{self.mlp}fc1")(stack.norm(self.norms[1])(x))
    return x + dense(name=f"{self.mlp}fc2")(_ACTIVATIONS[stack.activation](h)), None


def _layers(stack: Stack, name: str, x: jax.Array, *naming: Any) -> jax.Array:
  scanned = nn.scan(
    _Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=stack.layers
  )
  return scanned(stack, *naming, name=name)(x, None)[0]


class VisionTower(nn.Module):
  """From a square tile [3, side, side] to vectors [(side / patch / merge) ** 2, out_width].

  Attributes:
    grid: How many patches along a side it has positions for. A smaller tile takes a spread of them.
    merge: Each square of so many patches along a side makes one vector.
  """

  stack: Stack
  patch: int
  grid: int
  merge: int
  out_width: int

  @nn.compact
  def __call__(self, tile: jax.Array) -> jax.Array:
    stack, prefix, side = self.stack, "model.vision_model", tile.shape[1] // self.patch
    # Transposed, a file's kernel is [x, y, colour, out], so the tile is turned too.
    window, name = (self.patch,) * 2, f"{prefix}.embeddings.patch_embedding"
    x = nn.Conv(stack.width, window, window, "VALID", name=name)(tile.T).swapaxes(0, 1)
    spread = np.arange(side) * self.grid // side
    positions = nn.Embed(self.grid**2, stack.width, name=f"{prefix}.embeddings.position_embedding")
    x = (x + positions(spread[:, None] * self.grid + spread)).reshape(side**2, -1)
    x = _layers(stack, f"{prefix}.encoder.layers", x, ("layer_norm1", "layer_norm2"), "mlp.", True)
    x, across = stack.norm(f"{prefix}.post_layernorm")(x), side // self.merge
    x = x.reshape(across, self.merge, across, -1).swapaxes(1, 2).reshape(across**2, -1)
    return nn.Dense(self.out_width, False, name="model.connector.modality_projection.proj")(x)


class AudioTower(nn.Module):
  """From a log-mel spectrogram [2 * positions, bands] to states [positions, width]."""

  stack: Stack
  positions: int

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    stack, prefix = self.stack, "model.encoder"
    for stride in (1, 2):
      x = nn.Conv(stack.width, (3,), stride, 1, name=f"{prefix}.conv{stride}")(x)
      x = _ACTIVATIONS["gelu"](x)
    x += nn.Embed(self.positions, stack.width, name=f"{prefix}.embed_positions").embedding
    norms = "self_attn_layer_norm", "final_layer_norm"
    x = _layers(stack, f"{prefix}.layers", x, norms, "", False)
    return stack.norm(f"{prefix}.layer_norm")(x)


def find_weights(
  name: str, tower: nn.Module, input_shape: tuple[int, ...], stored: Mapping[str, Stored]
) -> Callable[[], PyTree]:
  """Checks that the files hold the tower. Returns what reads it, in float32, onto the host."""
  abstract = jax.eval_shape(lambda: tower.init(jax.random.key(0), jnp.zeros(input_shape)))
  sources: dict[tuple[str, ...], list[Stored]] = {}
  for path, leaf in flatten_dict(abstract["params"]).items():
    *modules, kind = path
    owners, shape = modules, leaf.shape
    if len(modules) == 2:
      owners, shape = [f"{modules[0]}.{n}.{modules[1]}" for n in range(shape[0])], shape[1:]
    shape = shape[::-1] if kind == "kernel" else shape
    for tensor in (f"{owner}.{'bias' if kind == 'bias' else 'weight'}" for owner in owners):
      if (found := stored.get(tensor)) is None or found.shape != shape:
        raise UserError(f"{name} has no {tensor} of shape {shape}, which its config.json means.")
      if not found.dtype.endswith(("F16", "F32", "F64")):
        raise UserError(f"{name} is quantized ({found.dtype}). Name the original.")
      sources.setdefault(path, []).append(found)

  def read(path: tuple[str, ...]) -> np.ndarray:
    tensors = [source.read().astype(np.float32) for source in sources[path]]
    tensors = [x.T if path[-1] == "kernel" else x for x in tensors]
    return np.stack(tensors) if len(path) == 3 else tensors[0]

  return lambda: {"params": unflatten_dict({path: read(path) for path in sources})}
