"""Attention by an accelerator's fused kernel: cuDNN on a GPU, splash on a TPU.

Neither kernel can be told about shared prompts except by a mask. So queries go in chunks, each with
its own strip of the mask, which keeps memory linear in the row's length. A chunk sees all its keys
in one call: two calls cannot be merged, as neither kernel differentiates its log-sum-exp.
"""

import functools
from collections.abc import Callable
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh

from rl_lm import mesh as meshes
from rl_lm.model.attention import BLOCK, Attention, packed_attention, plain_attention, visible
from rl_lm.model.decoder import Attend, Decoder, Layer
from rl_lm.model.products import KEPT
from rl_lm.types import NO_ID, Layout, PyTree

# (q [R, Q, heads, d], k and v [R, L, kv_heads, d], mask [R, Q, L]) -> output like q.
Kernel: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]

_CHUNK = 2048


def attention_for(decoder: Decoder, mesh: Mesh) -> Attention:
  """Returns the attention that suits the mesh's devices, for training and prefill."""
  device, head_dim = mesh.devices.flat[0], decoder.arch.head_dim
  if device.platform == "tpu":
    return functools.partial(fused_attention, splash_kernel, mesh)
  # What cuDNN asks for: an NVIDIA card from Ampere on, 16-bit numbers and a modest head.
  cuda = device.platform == "gpu" and "cuda" in device.client.platform_version
  suits = decoder.dtype == jnp.bfloat16 and head_dim % 8 == 0 and head_dim <= 128
  if cuda and suits and float(device.compute_capability) >= 8:
    return functools.partial(fused_attention, cudnn_kernel, mesh)
  return packed_attention


def cudnn_kernel(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  mask: jax.Array,
  implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
  """A `Kernel` that computes masked scores too. With `xla`, the same call runs on any device."""
  return jax.nn.dot_product_attention(
    q, k, v, mask=mask[:, None], scale=1.0, implementation=implementation
  )


def splash_kernel(
  q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, interpret: bool = False
) -> jax.Array:
  """A `Kernel` that skips masked blocks. With `interpret`, it runs on any device."""
  from jax.experimental.pallas.ops.tpu import splash_attention as splash

  size = _largest_tile(q.shape[1], 4 * BLOCK)
  names = ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")
  blocks = splash.BlockSizes(**{f"block_{name}": size for name in names})  # type: ignore[arg-type]

  def one_row(row: PyTree) -> jax.Array:
    *qkv, mask = row
    run = splash.make_splash_mha_single_device(mask[None], block_sizes=blocks, interpret=interpret)
    # JAX makes an array of this flag and then branches on it, which fails under `jit`.
    run.fwd_mask_info = run.fwd_mask_info._replace(is_dynamic_mask=True)
    return jnp.swapaxes(run(*(x.swapaxes(0, 1) for x in qkv)), 0, 1)

  return jax.lax.map(one_row, (q, k, v, mask))


def fused_attention(kernel: Kernel, mesh: Mesh, layout: Layout, chunk: int = _CHUNK) -> Attend:
  """Returns attention that runs `kernel` on each device's own rows and heads."""
  length = layout.position.shape[1]
  if length % BLOCK:
    return plain_attention(layout)
  size = _largest_tile(length, chunk)

  def on_device(
    q: jax.Array, k: jax.Array, v: jax.Array, layout: Layout, window: jax.Array
  ) -> jax.Array:
    def one_chunk(part: PyTree) -> jax.Array:
      return _attend_chunk(kernel, (part[0], k, v), (part[1], layout, window))

    parts = jax.tree.map(
      lambda x: x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1), (q, layout)
    )
    return jax.lax.map(one_chunk, parts).swapaxes(0, 1).reshape(q.shape)

  def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, layer: Layer, cache: PyTree
  ) -> tuple[jax.Array, PyTree]:
    heads = meshes.sharding(mesh, k.shape, [meshes.ROWS, None, "tensor"]).spec
    specs = heads, heads, heads, jax.P(heads[0]), jax.P()
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
    # Tied to the layer, or JAX would lift the masks out of the loop over layers and keep them all.
    places = jax.lax.optimization_barrier((layout, layer.window))
    return checkpoint_name(sharded(q, k, v, *places), KEPT), cache

  return attend


def _largest_tile(length: int, limit: int) -> int:
  return max(size for size in range(BLOCK, limit + 1, BLOCK) if length % size == 0)


def _call(kernel: Kernel, qkv: PyTree, places: PyTree) -> jax.Array:
  queries, keys, window = places
  # A kernel's softmax needs a key, so padding gets the first one.
  spare = (queries.prefix == NO_ID)[..., None] & (jnp.arange(keys.prefix.shape[1]) == 0)
  return kernel(*qkv, visible(queries, keys, window) | spare)  # type: ignore[call-arg]


def _in_full_precision(qkv: PyTree) -> PyTree:
  """A kernel takes no precision argument, and a TPU's default rounds float32 to bfloat16."""
  return jax.default_matmul_precision("highest" if qkv[0].dtype == jnp.float32 else "default")


def _forward(kernel: Kernel, qkv: PyTree, places: PyTree) -> tuple[jax.Array, PyTree]:
  with _in_full_precision(qkv):
    return _call(kernel, qkv, places), (qkv, places)


def _backward(kernel: Kernel, saved: PyTree, d_out: jax.Array) -> PyTree:
  qkv, places = saved
  with _in_full_precision(qkv):
    return *jax.vjp(lambda qkv: _call(kernel, qkv, places), qkv)[1](d_out), None


# Keeps only its inputs: the kernels' own rules would keep every strip of the mask.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_chunk(kernel: Kernel, qkv: PyTree, places: PyTree) -> jax.Array:
  return _forward(kernel, qkv, places)[0]


_attend_chunk.defvjp(_forward, _backward)
