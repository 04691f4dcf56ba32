"""A mixture of experts: each token goes through the few gated MLPs that a router picks for it.

An expert takes however many tokens choose it, so no token's result depends on its neighbours.
"""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from rl_lm import mesh as meshes
from rl_lm.model.architecture import Architecture
from rl_lm.model.products import contract, precision_of


class Router(nn.Module):
  """Gives tokens [N, width] the weights and the numbers of their experts, both [N, active]."""

  arch: Architecture
  dtype: Any

  @nn.compact
  def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    arch = self.arch
    kernel = self.param("kernel", nn.initializers.lecun_normal(), (arch.width, arch.experts))
    # The logits stay float32. Rounding them would make ties, and so more flips.
    probs = jax.nn.softmax(contract("nd,de->ne", x, kernel.astype(self.dtype)))
    weights, chosen = jax.lax.top_k(probs, arch.active_experts)
    return weights / weights.sum(-1, keepdims=True) if arch.norm_routing else weights, chosen


class Experts(nn.Module):
  """Adds up the chosen experts' outputs, with the router's weights."""

  arch: Architecture
  dtype: Any

  @nn.compact
  def __call__(self, x: jax.Array, weights: jax.Array, chosen: jax.Array) -> jax.Array:
    arch, fresh = self.arch, nn.initializers.lecun_normal(batch_axis=0)

    def kernel(name: str, inputs: int, outputs: int) -> jax.Array:
      shape = arch.experts, inputs, outputs
      own: Mapping[str, jax.Array] = self.param(name, lambda key: {"kernel": fresh(key, shape)})
      return own["kernel"].astype(self.dtype)

    gate, up = (kernel(name, arch.width, arch.mlp_width) for name in ("gate_proj", "up_proj"))
    down = kernel("down_proj", arch.mlp_width, arch.width)
    return _mix_on_each_device(x, weights, chosen, gate, up, down).astype(self.dtype)


def _mix_on_each_device(
  x: jax.Array, weights: jax.Array, chosen: jax.Array, *kernels: jax.Array
) -> jax.Array:
  """A device sorts only its own tokens, and has a slice of every expert's hidden units.

  Left to itself, the compiler would gather all tokens onto every device to sort them.
  """
  mesh = meshes.mesh_of(kernels[0])
  if mesh.size == 1:
    return _mix(x, weights, chosen, *kernels)
  tokens = meshes.sharding(mesh, x.shape, [meshes.ROWS]).spec
  (units,) = meshes.sharding(mesh, kernels[0].shape[-1:], ["tensor"]).spec
  inward, outward = jax.P(None, None, units), jax.P(None, units)

  def on_device(*operands: jax.Array) -> jax.Array:
    return jax.lax.psum(_mix(*operands), units or ())

  specs = tokens, tokens, tokens, inward, inward, outward
  return meshes.on_shards(mesh, on_device, specs, tokens)(x, weights, chosen, *kernels)


def _mix(x: jax.Array, weights: jax.Array, chosen: jax.Array, *kernels: jax.Array) -> jax.Array:
  gate, up, down = kernels
  order = jnp.argsort(chosen.ravel())
  sizes = jnp.bincount(chosen.ravel(), length=len(gate))
  product = functools.partial(jax.lax.platform_dependent, tpu=ragged_product, default=tiled_product)
  rows = x[order // chosen.shape[1]]
  hidden = nn.silu(product(rows, gate, sizes)) * product(rows, up, sizes)
  out = product(hidden.astype(x.dtype), down, sizes)[jnp.argsort(order)]
  return jnp.sum(out.reshape(*chosen.shape, -1) * weights[..., None], axis=1)


def ragged_product(rows: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
  """Multiplies runs of `sizes` [E] rows [M, in] by their own of `kernels` [E, in, out]."""
  return jax.lax.ragged_dot(rows, kernels, sizes, precision_of(kernels.dtype), jnp.float32)


def tiled_product(rows: jax.Array, kernels: jax.Array, sizes: jax.Array) -> jax.Array:
  """`ragged_product` where XLA has no kernel for it, and would multiply every row by every expert.

  Each run is padded to whole tiles of the mean run's length, which at worst doubles the rows.
  """
  count, experts = len(rows), len(kernels)
  tile = -(-count // experts)
  most_tiles = (count + min(count, experts) * (tile - 1)) // tile
  tiles = -(-sizes // tile)
  padding = tiles * tile - sizes
  before = jnp.repeat(jnp.cumsum(padding) - padding, sizes, total_repeat_length=count)
  places = jnp.arange(count) + before
  owners = jnp.repeat(jnp.arange(experts), tiles, total_repeat_length=most_tiles)
  padded = jnp.zeros((most_tiles * tile, rows.shape[1]), rows.dtype).at[places].set(rows)
  out = contract("tni,tio->tno", padded.reshape(most_tiles, tile, -1), kernels[owners])
  return out.reshape(most_tiles * tile, -1)[places]
