import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm.data.packing import pack
from rl_lm.model.attention import blocked_attention, packed_attention, plain_attention
from rl_lm.model.rope import read_rope, rotate
from rl_lm.model.token_stats import batch_stats
from rl_lm.types import NO_ID, Layout
from tests.helpers import episode, random_params, tiny_decoder


def test_bfloat16_rotations_tell_far_positions_apart():
  rope, positions = read_rope({}, head_dim=8), np.array([4096, 4097])
  rotated = rotate(jnp.ones((2, 1, 8), jnp.bfloat16), rope.rotation(jnp.asarray(positions)))
  angles = positions[:, None] * np.array([1, 0.1, 0.01, 0.001])
  exact = np.concatenate([np.cos(angles) - np.sin(angles), np.cos(angles) + np.sin(angles)], -1)
  assert rotated.dtype == jnp.bfloat16
  assert (rotated[0] != rotated[1]).any()
  np.testing.assert_allclose(np.float64(rotated[:, 0]), exact, atol=2**-7)


def test_embeddings_may_stand_in_for_ids():
  decoder, ids, positions = tiny_decoder(), np.array([[5, 6, 7]]), np.arange(3)[None]
  params, attend = random_params(decoder), plain_attention(Layout(ids * 0, ids * 0, positions))
  by_id, by_vector = (
    decoder.forward(params, inputs, jnp.asarray(positions), attend).hidden
    for inputs in (jnp.asarray(ids), params["embed"]["embedding"][ids])
  )
  np.testing.assert_array_equal(by_id, by_vector)


def test_leading_pads_change_no_logprob():
  decoder = tiny_decoder()
  params = random_params(decoder)
  batch, _ = next(pack([episode([1, 2, 3, 4], [5, 6, 7])], [1.0], 128))
  score = jax.jit(lambda b: batch_stats(decoder, packed_attention, params, b, 1.0)[0].logprob)
  for pads in (1, 17):
    shifted = jax.tree.map(lambda x, pads=pads: np.roll(x, pads, axis=1), batch)
    np.testing.assert_allclose(score(shifted)[shifted.mask], score(batch)[batch.mask], atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("attention", [plain_attention, lambda x: blocked_attention(x, 4)])
def test_queries_with_nothing_to_attend_to_stay_finite(attention, dtype):
  decoder = tiny_decoder(dtype)
  ids = np.array([[NO_ID] * 5 + [0] * 3, [NO_ID] * 8])
  positions = jnp.array([[0] * 5 + [0, 1, 2], [0] * 8])

  def total(params):
    attend = attention(Layout(ids, ids, positions))
    hidden = decoder.forward(params, positions, positions, attend).hidden
    return jnp.sum(hidden @ decoder.head(params).T, dtype=jnp.float32)

  results = jax.jit(jax.value_and_grad(total))(random_params(decoder))
  assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(results))
