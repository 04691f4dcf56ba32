"""The transformer: Llama, Mistral, Qwen2, Qwen3 and GPT-2 in one module.

Layers are stacked and scanned, so compile time does not grow with depth. The caller supplies the
attention, which is all that differs between training, prefill and decoding. On a mesh, which it
reads off the weights, rows stay on their devices and each layer's weights come to them in turn.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from rl_lm import mesh as meshes
from rl_lm.model import lora
from rl_lm.model.architecture import Architecture
from rl_lm.model.block import Block, make_norm
from rl_lm.model.products import KEPT
from rl_lm.model.rope import rotate
from rl_lm.programs import shared
from rl_lm.types import NO_ID, PyTree


class Layer(NamedTuple):
  """A layer's index, and how many positions back it attends. Both are traced scalars."""

  number: jax.Array
  window: jax.Array


# (q [R, L, heads, d], k and v [R, L, kv_heads, d], layer, cache) -> (output like q, cache).
# q is already scaled.
Attend: TypeAlias = Callable[
  [jax.Array, jax.Array, jax.Array, Layer, PyTree], tuple[jax.Array, PyTree]
]


class Forward(NamedTuple):
  """What the decoder returns.

  Attributes:
    hidden: The final hidden states [R, L, width].
    cache: As the last layer's attention left it.
    layer_weights: The trained part of `params["layers"]`, unchanged. The backward pass adds each
      layer's gradient into this output's cotangent, so a running sum there needs no second copy.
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
    self,
    inputs: jax.Array,
    positions: jax.Array,
    attend: Attend,
    cache: PyTree = None,
    media: Mapping[str, jax.Array] | None = None,
  ) -> Forward:
    """Runs all layers.

    Args:
      inputs: Token ids [R, L], or embeddings [R, L, width].
      positions: Shape [R, L].
      attend: The attention of every layer.
      cache: Handed from each layer's `attend` to the next.
      media: By sense, an encoder's vectors [R, L, its width] where the id is NO_ID, and else 0.
    """
    arch, block = self.arch, Block(self.arch, self.dtype, parent=None)
    table = functools.partial(nn.Embed, arch.vocab_size, arch.width)
    x = look_up(table(name="embed").embedding, inputs) if inputs.ndim == 2 else inputs
    x = self._with_media(x, inputs, media or {}).reshape(-1, arch.width).astype(self.dtype)
    if arch.gpt2:
      learned = nn.Embed(arch.context_length, arch.width, name="position_embed").embedding
      # Padding may lie past the context, and a NaN there would spread.
      x += jnp.take(learned, positions.reshape(-1), axis=0, mode="clip").astype(self.dtype)
    if self.is_initializing():
      if not arch.tied_head:
        table(name="lm_head")(inputs)
      keys = jax.random.split(self.make_rng("params"), arch.layers)
      fresh = jax.vmap(lambda key: block.init(key, x, lambda q, k, v: (q, None))["params"])(keys)
      self.put_variable("params", "layers", fresh)
    stacked, frozen = lora.split(self.get_variable("params", "layers"))
    unstacked: PyTree = self.get_variable("params", "unstacked", {})
    constant, rotation = jax.lax.stop_gradient(stacked), arch.rope.rotation(positions)
    mesh = meshes.mesh_of(jax.tree.leaves(stacked)[0])
    rows = meshes.sharding(mesh, positions.shape, [meshes.ROWS]).spec[0]
    heads = meshes.sharding(mesh, [arch.kv_heads], ["tensor"]).spec[0]
    # The layers' inputs are all that `remat` keeps, so there the tensor axis shares them too.
    kept = "tensor" if self.remat and positions.shape[1] > 1 else None

    def run_layer(carry: Forward, layer: Layer) -> tuple[Forward, None]:
      def attend_here(*qkv: jax.Array) -> tuple[jax.Array, PyTree]:
        q, k, v = (h.reshape(*positions.shape, *h.shape[1:]) for h in qkv)
        q, k, v = (meshes.constrain(mesh, h, rows, None, heads) for h in (q, k, v))
        q, k = rotate(q, rotation) * arch.head_dim**-0.5, rotate(k, rotation)
        return attend(q, k, v, layer, carry.cache)

      weights, passed_on = _take_layer(constant, carry.layer_weights, layer.number)
      weights = lora.join(weights, jax.tree.map(lambda leaf: leaf[layer.number], frozen))
      weights = _for_products(mesh, weights, self.dtype)
      variables = {"params": weights, "unstacked": unstacked, "layer": {"number": layer.number}}
      x, cache = block.apply(variables, meshes.constrain(mesh, carry.hidden, rows), attend_here)
      x = meshes.constrain(mesh, x, rows)
      return Forward(meshes.constrain(mesh, x, rows, kept), cache, passed_on), None

    keep = None if self.remat else jax.checkpoint_policies.save_only_these_names(KEPT)
    step = jax.checkpoint(run_layer, prevent_cse=False, policy=keep)
    layers = Layer(jnp.arange(arch.layers), jnp.array(arch.windows))
    x = meshes.constrain(mesh, x, rows, kept)
    out, _ = jax.lax.scan(step, Forward(x, cache, stacked), layers)
    hidden = make_norm(arch, self.dtype, "norm")(out.hidden)
    hidden = meshes.constrain(mesh, hidden, rows)
    return out._replace(hidden=hidden.reshape(*positions.shape, arch.width))

  @nn.nowrap
  def _with_media(self, x: jax.Array, ids: jax.Array, media: Mapping[str, jax.Array]) -> jax.Array:
    """A borrowed encoder's vectors are cut to length 1, and weigh the rows of a learned table.

    As a table, that projector is left alone by ISO, which would fix its random spectrum.
    """
    projectors = {
      sense: nn.Embed(width, self.arch.width, name=f"{sense}_embed").embedding
      for sense, width in self.arch.projectors
    }
    x = jnp.where(ids[..., None] == NO_ID, 0, x) if media else x
    for sense, vectors in media.items():
      if sense in projectors:
        unit = vectors * jax.lax.rsqrt(jnp.sum(vectors**2, -1, keepdims=True) + 1e-12)
        vectors = unit @ projectors[sense]
      x += vectors
    return x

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
    return jax.eval_shape(shared(_random_params, self))

  @nn.nowrap
  def random_params_on(self, mesh: Mesh, key: jax.Array) -> PyTree:
    """Returns fresh weights, born sharded."""
    return shared(_random_params_program, self, mesh)(key)


def _random_params(decoder: Decoder) -> Callable[[], PyTree]:
  return lambda: decoder.random_params(jax.random.key(0))


def _random_params_program(decoder: Decoder, mesh: Mesh) -> Callable[[jax.Array], PyTree]:
  shardings = meshes.weight_shardings(mesh, decoder.abstract_params())
  return jax.jit(decoder.random_params, out_shardings=shardings)


def look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
  """Each device answers for its part of the vocabulary. The compiler would gather the parts."""
  mesh = meshes.mesh_of(table)
  if mesh.size == 1:
    return jnp.take(table, ids, axis=0)
  rows, vocab = meshes.sharding(mesh, [len(ids), len(table)], [meshes.ROWS, "tensor"]).spec

  def on_device(table: jax.Array, ids: jax.Array) -> jax.Array:
    ids -= jax.lax.axis_index(vocab) * len(table) if vocab else 0
    own = table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return jax.lax.psum(own, vocab or ())

  return meshes.on_shards(mesh, on_device, (jax.P(vocab), jax.P(rows)), jax.P(rows))(table, ids)


def _for_products(mesh: meshes.AnyMesh, layer: PyTree, dtype: Any) -> PyTree:
  """Gathers one layer's weights along the fsdp axis, the kernels in the products' type."""

  def cast(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
    return x.astype(dtype) if path[-1].key == "kernel" else x

  if mesh.shape["fsdp"] == 1:
    return layer
  return meshes.gather_weights(mesh, layer, functools.partial(jax.tree.map_with_path, cast))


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
