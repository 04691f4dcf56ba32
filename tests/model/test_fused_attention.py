"""The kernels run here in stand-in modes: splash interpreted, and cuDNN's call by XLA."""

import functools
import math
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm.data.packing import pack
from rl_lm.mesh import make_mesh
from rl_lm.model.architecture import NO_WINDOW
from rl_lm.model.attention import packed_attention, plain_attention
from rl_lm.model.fused_attention import attention_for, cudnn_kernel, fused_attention, splash_kernel
from rl_lm.types import Layout
from tests.helpers import episode, random_params, relative_error, tiny_decoder
from tests.model.test_attention import outputs_and_gradients

SPLASH = functools.partial(splash_kernel, interpret=True)
CUDNN = functools.partial(cudnn_kernel, implementation="xla")


def batch_of_groups():
  random = np.random.default_rng(0)
  episodes = [
    episode([group] * (1 + 40 * group), random.integers(0, 256, random.integers(1, 60)))
    for group in range(4)
    for _ in range(3)
  ]
  batch, _ = next(pack(episodes, [1.0] * 12, 384, rows=2))
  assert batch.inputs.shape == (2, 384)
  return batch


@pytest.mark.parametrize(
  ("kernel", "mesh", "window", "dtype", "tolerance"),
  [
    (SPLASH, (1, 1, 1), 70, jnp.float32, 5e-5),
    (SPLASH, (2, 1, 2), NO_WINDOW, jnp.bfloat16, 0.3),
    (CUDNN, (1, 2, 2), NO_WINDOW, jnp.float32, 5e-5),
    (CUDNN, (4, 1, 1), 70, jnp.bfloat16, 0.3),
  ],
)
def test_kernels_give_the_plain_values_and_gradients(kernel, mesh, window, dtype, tolerance):
  layout = batch_of_groups().layout
  fused = functools.partial(fused_attention, kernel, make_mesh(*mesh), chunk=128)
  found = outputs_and_gradients(fused, layout, window, dtype)
  expected = outputs_and_gradients(plain_attention, layout, window)
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), found, expected)


def test_the_decoder_has_the_plain_gradient_through_splash():
  batch, decoder = batch_of_groups(), tiny_decoder()

  def gradient(attention):
    def total(params):
      out = decoder.forward(params, batch.inputs, batch.layout.position, attention(batch.layout))
      return jnp.sum(out.hidden[..., 0] * batch.mask)

    return jax.jit(jax.grad(total))(random_params(decoder))

  fused = functools.partial(fused_attention, SPLASH, make_mesh(2, 1, 2))
  assert relative_error(gradient(fused), gradient(plain_attention)) < 1e-5


def lowered_gradient(attention, length, platform):
  decoder = tiny_decoder(jnp.bfloat16, head_dim=64)

  def total(params, ids, layout):
    return decoder.forward(params, ids, layout.position, attention(layout)).hidden.sum()

  ids = jax.ShapeDtypeStruct((1, length), jnp.int32)
  traced = jax.jit(jax.grad(total)).trace(decoder.abstract_params(), ids, Layout(ids, ids, ids))
  return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
  ("kernel", "platform", "call"),
  [
    (splash_kernel, "tpu", "tpu_custom_call"),
    (cudnn_kernel, "cuda", "cudnn$fmha"),
    (None, "cpu", ""),
  ],
)
def test_each_backends_program_has_no_array_that_grows_as_the_square(
  kernel, platform, call, monkeypatch
):
  monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
  attention = (
    functools.partial(fused_attention, kernel, make_mesh()) if kernel else packed_attention
  )
  length = 131_072
  program = lowered_gradient(attention, length, platform)
  assert call in program
  shapes = set(re.findall(r"tensor<([\dx]+)x[a-z]", program))
  assert max(math.prod(map(int, shape.split("x"))) for shape in shapes) <= 2048 * length


@pytest.mark.parametrize(
  ("platform", "version", "capability", "dtype", "kernel"),
  [
    ("tpu", "", None, jnp.float32, splash_kernel),
    ("gpu", "PJRT C API\ncuda 13000", "9.0", jnp.bfloat16, cudnn_kernel),
    ("gpu", "PJRT C API\ncuda 13000", "9.0", jnp.float32, None),
    ("gpu", "PJRT C API\ncuda 13000", "7.5", jnp.bfloat16, None),
    ("gpu", "PJRT C API\nrocm 70000", "gfx942", jnp.bfloat16, None),
    ("cpu", "cpu", None, jnp.bfloat16, None),
  ],
)
def test_the_backend_picks_the_kernel(platform, version, capability, dtype, kernel):
  client = SimpleNamespace(platform_version=version)
  device = SimpleNamespace(platform=platform, client=client, compute_capability=capability)
  attention = attention_for(tiny_decoder(dtype), SimpleNamespace(devices=np.array([device])))
  assert attention.args[0] is kernel if kernel else attention is packed_attention
