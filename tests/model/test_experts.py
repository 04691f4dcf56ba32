"""test_transformers_parity.py compares the mixture of experts with transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import routing_flips
from rl_lm.model.experts import Experts, ragged_product, tiled_product
from rl_lm.optim import make_optimizer
from rl_lm.sampling import Request, SamplingParams
from tests.helpers import (
  EXPERTS,
  picked,
  plain_logprobs,
  random_params,
  relative_error,
  tiny_decoder,
  tiny_run,
)


def gaussian(*shape):
  return np.float32(np.random.default_rng(shape).normal(size=shape))


@pytest.mark.parametrize("product", [ragged_product, tiled_product])
def test_each_row_meets_its_own_expert_however_uneven_the_runs(product):
  def results(multiply, rows, kernels):
    out, backward = jax.vjp(multiply, rows, kernels)
    return out, backward(jnp.sin(out))

  ours = jax.jit(lambda sizes, *xs: results(lambda *xs: product(*xs, sizes), *xs))
  plain = jax.jit(lambda own, *xs: results(lambda x, k: jnp.einsum("mi,mio->mo", x, k[own]), *xs))
  for sizes in ([3, 3, 3, 3], [0, 0, 12, 0], [4, 4, 0, 4], [1, 1, 1, 9], [0, 1, 0, 1]):
    operands = gaussian(sum(sizes), 5), gaussian(4, 5, 6)
    expected = plain(np.repeat(np.arange(4), sizes), *operands)
    assert relative_error(ours(np.array(sizes), *operands), expected) < 1e-6


def test_the_cost_follows_the_active_experts_and_not_all_of_them():
  sizes = {"num_experts": 64, "hidden_size": 256, "moe_intermediate_size": 128}
  experts = Experts(tiny_decoder(**EXPERTS | sizes).arch, jnp.float32)
  inputs = np.zeros((512, 256), np.float32), np.zeros((512, 2), np.float32), np.zeros((512, 2), int)
  params = jax.eval_shape(experts.init, jax.random.key(0), *inputs)
  flops = jax.jit(experts.apply).lower(params, *inputs).compile().cost_analysis()["flops"]
  assert 1 <= flops / (512 * 2 * 3 * 2 * 256 * 128) < 2.5


def test_a_mesh_samples_from_the_distribution_of_one_device():
  run = tiny_run(tiny_decoder(**EXPERTS), (1, 2, 2))
  for done in run.generate([Request((1, 2, 3), (0, i)) for i in range(4)], SamplingParams(8)):
    plain = plain_logprobs(run.decoder, random_params(run.decoder), (1, 2, 3), done.tokens)
    np.testing.assert_allclose(done.logprobs, picked(plain, done.tokens), atol=1e-4, rtol=0)


def test_a_token_does_not_notice_others_crowding_its_experts():
  decoder = tiny_decoder(**EXPERTS)
  params = jax.tree.map(lambda x: x[0], random_params(decoder)["layers"]["experts"])
  mix = jax.jit(Experts(decoder.arch, jnp.float32).apply)
  x, weights = gaussian(64, 32), gaussian(64, 2)
  crowded = np.tile([0, 1], (64, 1))
  alone = np.vstack([crowded[1:] + 2, crowded[:1]])
  last = (mix({"params": params}, x, weights, chosen)[-1] for chosen in (crowded, alone))
  assert relative_error(*last) < 1e-6


def test_iso_and_muon_take_each_expert_as_a_matrix():
  optimizer = make_optimizer("iso_muon", 0.05)
  step = jax.jit(lambda p, g: optimizer.update(g, optimizer.init(p), p)[0])
  weight, gradient = gaussian(2, 3, 6, 4), gaussian(2, 3, 4, 6).swapaxes(2, 3)
  tree = lambda x: {"layers": {"experts": {"up_proj": {"kernel": x}}}}  # noqa: E731
  (together,) = jax.tree.leaves(step(tree(weight), tree(gradient)))
  np.testing.assert_allclose(together[1, 2], step(weight[1, 2], gradient[1, 2]), atol=1e-5)


def test_trust_region_masking_rejects_episodes_whose_routing_flipped():
  run = tiny_run(tiny_decoder(**EXPERTS))
  flipped, largest_kl, rejected = routing_flips.Trial(run, jnp.bfloat16, 64, 16).measure(0)
  assert 0 < flipped.sum() < len(flipped)
  assert rejected[0.001][flipped].mean() > 0.5 and not rejected[0.05][~flipped].any()
  assert np.median(largest_kl[flipped]) > 10 * np.median(largest_kl[~flipped])
