"""The transformer: Llama, Mistral, Qwen2 and Qwen3 in one module.

Layers are stacked and scanned, so compile time does not grow with depth. The caller supplies the
attention, which is all that differs between training, prefill and decoding.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp

from rl_lm.model.architecture import Architecture
from rl_lm.model.rope import rotate
from rl_lm.types import PyTree


class Layer(NamedTuple):
  """A layer's index, and how many positions back it attends. Both are traced scalars."""

  number: jax.Array
  window: jax.Array


# (q [R, L, heads, d], k and v [R, L, kv_heads, d], layer, cache) -> (output like q, cache).
# q is already scaled.
Attend: TypeAlias = Callable[
  [jax.Array, jax.Array, jax.Array, Layer, PyTree], tuple[jax.Array, PyTree]
]


def precision_of(dtype: Any) -> jax.lax.Precision | None:
  """Keeps accelerators from multiplying float32 in fewer bits."""
  return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def contract(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
  """An einsum with operands in `b`'s type and a float32 result."""
  a, precision = a.astype(b.dtype), precision_of(b.dtype)
  return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


class Block(nn.Module):
  """Attention and a gated MLP. Submodules are named as in Hugging Face checkpoints."""

  arch: Architecture
  dtype: Any
  attend: Attend

  @nn.compact
  def __call__(
    self, carry: tuple[jax.Array, PyTree], layer: Layer, rotation: tuple[jax.Array, jax.Array]
  ) -> tuple[tuple[jax.Array, PyTree], None]:
    arch, (x, cache) = self.arch, carry
    dense = functools.partial(nn.Dense, dtype=self.dtype, precision=precision_of(self.dtype))
    norm = functools.partial(nn.RMSNorm, epsilon=arch.norm_eps, dtype=self.dtype)

    def split_heads(h: jax.Array, heads: int, name: str) -> jax.Array:
      h = dense(heads * arch.head_dim, arch.qkv_bias, name=name)(h)
      return h.reshape(*h.shape[:-1], heads, arch.head_dim)

    h = norm(name="input_layernorm")(x)
    q = split_heads(h, arch.heads, "q_proj")
    k = split_heads(h, arch.kv_heads, "k_proj")
    v = split_heads(h, arch.kv_heads, "v_proj")
    if arch.qk_norm:
      q, k = norm(name="q_norm")(q), norm(name="k_norm")(k)
    q, k = rotate(q, rotation) * arch.head_dim**-0.5, rotate(k, rotation)
    h, cache = self.attend(q, k, v, layer, cache)
    x += dense(arch.width, arch.output_bias, name="o_proj")(h.reshape(*x.shape[:-1], -1))

    h = norm(name="post_attention_layernorm")(x)
    gate = dense(arch.mlp_width, arch.mlp_bias, name="gate_proj")(h)
    up = dense(arch.mlp_width, arch.mlp_bias, name="up_proj")(h)
    x += dense(arch.width, arch.mlp_bias, name="down_proj")(nn.silu(gate) * up)
    return (x, cache), None


class Decoder(nn.Module):
  """Token ids or embeddings in, final hidden states out. Weights are float32.

  Attributes:
    arch: The dimensions.
    dtype: The type of activations and matrix products.
    remat: Whether the backward pass recomputes each layer rather than keeping its activations.
  """

  arch: Architecture
  dtype: Any = jnp.float32
  remat: bool = False

  @nn.compact
  def __call__(
    self, inputs: jax.Array, positions: jax.Array, attend: Attend, cache: PyTree = None
  ) -> tuple[jax.Array, PyTree]:
    """Returns hidden states [R, L, width] and the cache as `attend` left it.

    Args:
      inputs: Token ids [R, L], or embeddings [R, L, width].
      positions: Shape [R, L].
      attend: The attention of every layer.
      cache: Handed from each layer's `attend` to the next.
    """
    arch = self.arch
    table = functools.partial(nn.Embed, arch.vocab_size, arch.width)
    x = table(name="embed")(inputs) if inputs.ndim == 2 else inputs
    if not arch.tied_head and self.is_initializing():
      table(name="lm_head")(inputs)
    blocks = nn.scan(
      nn.remat(Block, prevent_cse=False) if self.remat else Block,
      variable_axes={"params": 0},
      split_rngs={"params": True},
      in_axes=(0, nn.broadcast),
      check_constancy_invariants=False,
    )(arch, self.dtype, attend, name="layers")
    layers = Layer(jnp.arange(arch.layers), jnp.array(arch.windows))
    (x, cache), _ = blocks((x.astype(self.dtype), cache), layers, arch.rope.rotation(positions))
    return nn.RMSNorm(arch.norm_eps, dtype=self.dtype, name="norm")(x), cache

  @nn.nowrap
  def hidden(self, params: PyTree, *args: Any) -> tuple[jax.Array, PyTree]:
    """Calls the decoder with these weights."""
    return self.apply({"params": params}, *args)  # type: ignore[return-value]

  @nn.nowrap
  def head(self, params: PyTree) -> jax.Array:
    """Returns the output matrix [vocab, width], in the type of the activations."""
    return params["embed" if self.arch.tied_head else "lm_head"]["embedding"].astype(self.dtype)

  @nn.nowrap
  def random_params(self, key: jax.Array) -> PyTree:
    """Returns fresh weights."""
    ids = jnp.zeros((1, 1), jnp.int32)
    return self.init(key, ids, ids, lambda q, k, v, layer, cache: (q, cache))["params"]

  @nn.nowrap
  def abstract_params(self) -> PyTree:
    """Returns the weights' shapes, without allocating them."""
    return jax.eval_shape(lambda: self.random_params(jax.random.key(0)))
