"""One layer of the transformer."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rl_lm.model.architecture import Architecture
from rl_lm.model.experts import Experts, Router
from rl_lm.model.lora import Lora, initial_a
from rl_lm.model.products import KEPT, contract, precision_of
from rl_lm.model.unstacked import Unstacked
from rl_lm.types import PyTree


class _Adapted(nn.Module):
  """A projection with an adapter. The two are added in float32, where a small one still counts."""

  width: int
  bias: bool
  dtype: Any
  lora: Lora

  @nn.compact
  def __call__(self, x: jax.Array, unstacked: Callable[..., jax.Array] | None) -> jax.Array:
    inputs, rank, zeros = x.shape[-1], self.lora.rank, nn.initializers.zeros

    def times(h: jax.Array, matrix: jax.Array) -> jax.Array:
      return contract("ni,io->no", h, matrix.astype(self.dtype))

    # Declared as in `nn.Dense`, so that a seed gives the same base with adapters and without.
    kernel = self.param("kernel", nn.initializers.lecun_normal(), (inputs, self.width))
    bias = self.param("bias", zeros, (self.width,)).astype(self.dtype) if self.bias else 0
    a = self.param("lora_a", initial_a, (inputs, rank))
    b = self.param("lora_b", zeros, (rank, self.width))
    scale = self.param("scale", lambda _: jnp.float32(self.lora.alpha / rank))
    base = unstacked(x) if unstacked else times(x, kernel)
    return (base + bias + times(scale * times(x, a), b)).astype(self.dtype)


def make_norm(arch: Architecture, dtype: Any, name: str) -> nn.Module:
  """Returns the architecture's kind of normalization."""
  if arch.gpt2:
    return nn.LayerNorm(arch.norm_eps, dtype, use_fast_variance=False, name=name)
  return nn.RMSNorm(arch.norm_eps, dtype, name=name)


class Block(nn.Module):
  """Attention, then an MLP or experts. Submodules are named as in Llama's checkpoints."""

  arch: Architecture
  dtype: Any

  @nn.compact
  def __call__(self, x: jax.Array, attend: Callable[..., Any]) -> tuple[jax.Array, PyTree]:
    """Takes tokens [N, width]. `attend` maps q, k and v [N, heads, d] to (output, cache)."""
    arch = self.arch
    norm = functools.partial(make_norm, arch, self.dtype)
    copies = self.variables.get("unstacked")
    products = Unstacked(copies, self.variables.get("params"), self.get_variable("layer", "number"))

    def dense(name: str, h: jax.Array, width: int, bias: bool) -> jax.Array:
      unstacked = functools.partial(products, name) if copies else None
      if name in arch.lora.targets:
        adapted = _Adapted(width, bias, self.dtype, arch.lora, name=name)
        return checkpoint_name(adapted(h, unstacked), KEPT)
      if unstacked:
        return (unstacked(h) + self.get_variable("params", name).get("bias", 0)).astype(self.dtype)
      module = nn.Dense(width, bias, self.dtype, precision=precision_of(self.dtype), name=name)
      return checkpoint_name(module(h), KEPT)

    def split_heads(name: str, h: jax.Array, heads: int) -> jax.Array:
      return dense(name, h, heads * arch.head_dim, arch.qkv_bias).reshape(len(h), heads, -1)

    h = norm(name="input_layernorm")(x)
    if arch.gpt2:
      q, k, v = jnp.split(split_heads("qkv_proj", h, 3 * arch.heads), 3, axis=1)
    else:
      q = split_heads("q_proj", h, arch.heads)
      k = split_heads("k_proj", h, arch.kv_heads)
      v = split_heads("v_proj", h, arch.kv_heads)
    if arch.qk_norm:
      q, k = norm(name="q_norm")(q), norm(name="k_norm")(k)
    h, cache = attend(q, k, v)
    x += dense("o_proj", h.reshape(len(x), -1), arch.width, arch.output_bias)

    h = norm(name="post_attention_layernorm")(x)
    if arch.experts:
      weights, chosen = Router(arch, self.dtype, name="router")(h)
      return x + Experts(arch, self.dtype, name="experts")(h, weights, chosen), cache
    if arch.gpt2:
      h = nn.gelu(dense("up_proj", h, arch.mlp_width, arch.mlp_bias))
    else:
      gate = dense("gate_proj", h, arch.mlp_width, arch.mlp_bias)
      up = dense("up_proj", h, arch.mlp_width, arch.mlp_bias)
      h = nn.silu(gate) * up
    return x + dense("down_proj", h, arch.width, arch.mlp_bias), cache
