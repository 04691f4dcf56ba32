"""One layer of the transformer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.ad_checkpoint import checkpoint_name

from rl_lm.model.architecture import Architecture
from rl_lm.model.products import KEPT, precision_of, project_few
from rl_lm.types import PyTree


def with_unstacked_kernels(params: PyTree) -> PyTree:
  """Adds each layer's kernels apart and transposed, which the decoder then multiplies by.

  For a few rows on a CPU, cutting a kernel out of its stack and rearranging it costs more than the
  product. The result has no gradient.
  """
  kernels = {name: part["kernel"] for name, part in params["layers"].items() if "kernel" in part}
  apart = {name: [_transposed(k, i) for i in range(len(k))] for name, k in kernels.items()}
  return {**params, "unstacked": apart}


@jax.jit
def _transposed(stack: jax.Array, number: jax.Array) -> jax.Array:
  return jax.lax.optimization_barrier(stack[number]).T  # Fused, the two are slower.


def _project_by_layer(number: jax.Array, matrices: Sequence[jax.Array], x: jax.Array) -> jax.Array:
  return jax.lax.switch(number, [functools.partial(project_few, m) for m in matrices], x)


class Block(nn.Module):
  """Attention and a gated MLP. Submodules are named as in Hugging Face checkpoints."""

  arch: Architecture
  dtype: Any

  @nn.compact
  def __call__(self, x: jax.Array, attend: Callable[..., Any]) -> tuple[jax.Array, PyTree]:
    """Takes tokens [N, width]. `attend` maps q, k and v [N, heads, d] to (output, cache)."""
    arch = self.arch
    norm = functools.partial(nn.RMSNorm, epsilon=arch.norm_eps, dtype=self.dtype)

    def dense(name: str, h: jax.Array, width: int, bias: bool) -> jax.Array:
      matrices: Sequence[jax.Array] = self.get_variable("unstacked", name, ())
      if matrices:
        out = _project_by_layer(self.get_variable("layer", "number"), matrices, h)
        return (out + self.get_variable("params", name).get("bias", 0)).astype(self.dtype)
      module = nn.Dense(width, bias, self.dtype, precision=precision_of(self.dtype), name=name)
      return checkpoint_name(module(h), KEPT)

    def split_heads(name: str, h: jax.Array, heads: int) -> jax.Array:
      return dense(name, h, heads * arch.head_dim, arch.qkv_bias).reshape(len(h), heads, -1)

    h = norm(name="input_layernorm")(x)
    q = split_heads("q_proj", h, arch.heads)
    k = split_heads("k_proj", h, arch.kv_heads)
    v = split_heads("v_proj", h, arch.kv_heads)
    if arch.qk_norm:
      q, k = norm(name="q_norm")(q), norm(name="k_norm")(k)
    h, cache = attend(q, k, v)
    x += dense("o_proj", h.reshape(len(x), -1), arch.width, arch.output_bias)

    h = norm(name="post_attention_layernorm")(x)
    gate = dense("gate_proj", h, arch.mlp_width, arch.mlp_bias)
    up = dense("up_proj", h, arch.mlp_width, arch.mlp_bias)
    return x + dense("down_proj", nn.silu(gate) * up, arch.width, arch.mlp_bias), cache
