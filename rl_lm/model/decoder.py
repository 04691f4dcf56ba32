"""The transformer: Llama, Mistral, Qwen2 and Qwen3 in one module.

Layers are stacked and scanned, so compile time does not grow with depth. The caller supplies the
attention, which is all that differs between training, prefill and decoding.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from rl_lm.model.architecture import Architecture
from rl_lm.model.rope import rotate
from rl_lm.types import PyTree

# Marks the activations that the backward pass keeps.
KEPT = "kept"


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


@jax.jit
def project_few(matrix: jax.Array, x: jax.Array) -> jax.Array:
  """Multiplies a few rows [N, in] by a matrix [out, in], giving float32 [N, out]."""
  # On the left, a CPU reads the matrix as it lies. The barrier keeps XLA from swapping back.
  return jax.lax.optimization_barrier(contract("oi,ni->on", matrix, x.astype(matrix.dtype))).T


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


class Forward(NamedTuple):
  """What the decoder returns.

  Attributes:
    hidden: The final hidden states [R, L, width].
    cache: As the last layer's attention left it.
    layer_weights: `params["layers"]`, unchanged. The backward pass adds each layer's gradient
      into this output's cotangent, so a running sum given there grows with no second copy.
  """

  hidden: jax.Array
  cache: PyTree
  layer_weights: PyTree


class Decoder(nn.Module):
  """Token ids or embeddings in, final hidden states out. Weights are float32.

  Attributes:
    arch: The dimensions.
    dtype: The type of activations and matrix products.
    remat: Whether the backward pass recomputes whole layers. Otherwise the results of products
      and attention are kept for it, and it recomputes only the cheap steps between them.
  """

  arch: Architecture
  dtype: Any = jnp.float32
  remat: bool = False

  @nn.compact
  def __call__(
    self, inputs: jax.Array, positions: jax.Array, attend: Attend, cache: PyTree = None
  ) -> Forward:
    """Runs all layers.

    Args:
      inputs: Token ids [R, L], or embeddings [R, L, width].
      positions: Shape [R, L].
      attend: The attention of every layer.
      cache: Handed from each layer's `attend` to the next.
    """
    arch, block = self.arch, Block(self.arch, self.dtype, parent=None)
    table = functools.partial(nn.Embed, arch.vocab_size, arch.width)
    x = table(name="embed")(inputs) if inputs.ndim == 2 else inputs
    x = x.reshape(-1, arch.width).astype(self.dtype)
    if self.is_initializing():
      if not arch.tied_head:
        table(name="lm_head")(inputs)
      keys = jax.random.split(self.make_rng("params"), arch.layers)
      fresh = jax.vmap(lambda key: block.init(key, x, lambda q, k, v: (q, None))["params"])(keys)
      self.put_variable("params", "layers", fresh)
    stacked: PyTree = self.get_variable("params", "layers")
    unstacked: PyTree = self.get_variable("params", "unstacked", {})
    constant, rotation = jax.lax.stop_gradient(stacked), arch.rope.rotation(positions)

    def run_layer(carry: Forward, layer: Layer) -> tuple[Forward, None]:
      def attend_here(*qkv: jax.Array) -> tuple[jax.Array, PyTree]:
        q, k, v = (h.reshape(*positions.shape, *h.shape[1:]) for h in qkv)
        q, k = rotate(q, rotation) * arch.head_dim**-0.5, rotate(k, rotation)
        return attend(q, k, v, layer, carry.cache)

      weights, passed_on = _take_layer(constant, carry.layer_weights, layer.number)
      variables = {"params": weights, "unstacked": unstacked, "layer": {"number": layer.number}}
      x, cache = block.apply(variables, carry.hidden, attend_here)
      return Forward(x, cache, passed_on), None

    keep = None if self.remat else jax.checkpoint_policies.save_only_these_names(KEPT)
    step = jax.checkpoint(run_layer, prevent_cse=False, policy=keep)
    layers = Layer(jnp.arange(arch.layers), jnp.array(arch.windows))
    out, _ = jax.lax.scan(step, Forward(x, cache, stacked), layers)
    hidden = nn.RMSNorm(arch.norm_eps, dtype=self.dtype, name="norm")(out.hidden)
    return out._replace(hidden=hidden.reshape(*positions.shape, arch.width))

  @nn.nowrap
  def forward(self, params: PyTree, *args: Any) -> Forward:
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


@jax.custom_vjp
def _take_layer(values: PyTree, stacked: PyTree, number: jax.Array) -> tuple[PyTree, PyTree]:
  """Returns one layer of `values`, which equal `stacked`, and `stacked` itself.

  Reading `values` keeps the loop from saving the whole stack for each layer's backward pass.
  """
  return jax.tree.map(lambda leaf: leaf[number], values), stacked


def _add_layer_gradient(number: jax.Array, cotangents: tuple[PyTree, PyTree]) -> PyTree:
  d_layer, d_stacked = cotangents
  return None, jax.tree.map(lambda sums, d: sums.at[number].add(d), d_stacked, d_layer), None


_take_layer.defvjp(lambda *args: (_take_layer(*args), args[2]), _add_layer_gradient)
