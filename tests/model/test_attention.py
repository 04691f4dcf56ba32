import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm.data.packing import pack
from rl_lm.model.architecture import NO_WINDOW
from rl_lm.model.attention import blocked_attention, packed_attention, plain_attention, visible
from rl_lm.model.decoder import Layer
from rl_lm.types import NO_ID, Layout
from tests.helpers import episode


def test_responses_see_their_prefix_and_themselves():
  # Two responses of two tokens, their prefix of two, and a pad.
  layout = Layout(
    episode=np.array([[0, 0, 1, 1, NO_ID, NO_ID, NO_ID]]),
    prefix=np.array([[0, 0, 0, 0, 0, 0, NO_ID]]),
    position=np.array([[2, 3, 2, 3, 0, 1, 0]]),
  )
  rows = ["".join(str(int(seen)) for seen in row) for row in visible(layout, layout)[0]]
  assert rows == ["1000110", "1100110", "0010110", "0011110", "0000100", "0000110", "0000000"]


def outputs_and_gradients(attention, layout, window, dtype=jnp.float32):
  random = np.random.default_rng(1)
  q, k, v, weights = (random.normal(size=(*layout.prefix.shape, h, 8)) for h in (4, 2, 2, 4))
  real = (layout.prefix != NO_ID)[..., None, None]

  def total(qkv):
    out = attention(layout)(*qkv, Layer(jnp.int32(0), jnp.int32(window)), None)[0] * real
    return jnp.sum(out * weights), out

  qkv = [jnp.asarray(x, dtype) for x in (q, k, v)]
  return jax.tree.map(np.float32, jax.jit(jax.grad(total, has_aux=True))(qkv))


@pytest.mark.parametrize(
  ("window", "dtype", "tolerance"),
  [(NO_WINDOW, jnp.float32, 5e-5), (11, jnp.float32, 5e-5), (NO_WINDOW, jnp.bfloat16, 0.3)],
)
def test_blocks_give_the_plain_values_and_gradients(window, dtype, tolerance):
  random = np.random.default_rng(0)
  episodes = [
    episode([group] * (1 + 13 * group), np.zeros(random.integers(1, 40)))
    for group in range(5)
    for _ in range(3)
  ]
  layout = next(pack(episodes, [1.0] * 15, 256, rows=2))[0].layout
  found = outputs_and_gradients(lambda x: blocked_attention(x, 32), layout, window, dtype)
  expected = outputs_and_gradients(plain_attention, layout, window)
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), found, expected)


def test_memory_is_linear_in_length():
  def temporary_bytes(length):
    def total(qkv, layout):
      return packed_attention(layout)(*qkv, Layer(0, NO_WINDOW), None)[0].sum()

    ids, heads = jnp.zeros((1, length), jnp.int32), jnp.zeros((1, length, 2, 64))
    compiled = jax.jit(jax.grad(total)).lower([heads] * 3, Layout(ids, ids, ids)).compile()
    return compiled.memory_analysis().temp_size_in_bytes

  assert temporary_bytes(40_960) <= 10 * temporary_bytes(4096)
