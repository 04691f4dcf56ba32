import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rl_lm.data.packing import pack
from rl_lm.model.token_stats import Readout, token_stats
from rl_lm.objectives import supervised_objective
from rl_lm.training.learner import Learner
from rl_lm.types import TokenStats
from tests.helpers import episode, tiny_decoder, tiny_run


def dense_stats(policy, sampler, targets, mask, temperature, chunk):
  p, q = (jax.nn.log_softmax(x.hidden @ x.head.T / temperature) for x in (policy, sampler))
  return TokenStats(
    jnp.take_along_axis(p, targets[..., None], -1)[..., 0],
    -(jnp.exp(p) * p).sum(-1),
    (jnp.exp(q) * (q - p)).sum(-1),
    jnp.abs(jnp.exp(q) - jnp.exp(p)).sum(-1) / 2,
  )


@pytest.mark.parametrize("scored", [1, 8, 9, 24])
def test_chunks_give_the_dense_values_and_gradients(scored):
  random = np.random.default_rng(0)
  policy, sampler = (
    Readout(*(jnp.float32(random.normal(size=shape)) for shape in [(2, 24, 6), (50, 6)]))
    for _ in range(2)
  )
  targets, mask = (
    random.integers(0, 50, (2, 24)),
    np.arange(24) < np.array([[scored // 2], [scored]]),
  )
  a, b = random.normal(size=(2, 2, 24))

  def results(compute):
    def total(policy):
      stats = compute(policy, sampler, targets, mask, 0.7, 8)
      stats = jax.tree.map(lambda x: jnp.where(mask, x, 0), stats)
      return jnp.sum(a * stats.logprob + b * stats.entropy), stats

    return jax.jit(jax.grad(total, has_aux=True))(policy)

  found, expected = results(token_stats), results(dense_stats)
  jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=3e-5), found, expected)


def test_worked_values():
  def stats(policy_logits, sampler_logits, temperature):
    policy, sampler = (
      Readout(jnp.ones((1, 1, 1)), jnp.array(x)[:, None]) for x in (policy_logits, sampler_logits)
    )
    found = token_stats(policy, sampler, jnp.array([[0]]), jnp.array([[True]]), temperature, 1)
    return jax.tree.map(lambda x: x.item(), found)

  assert stats([1.0, 0.0], [1.0, 0.0], 0.5).logprob == pytest.approx(-0.1269, abs=1e-4)
  moved = stats(np.log([0.7, 0.3]), [0.0, 0.0], 1.0)
  assert (moved.sampler_kl, moved.sampler_tv) == pytest.approx((0.087177, 0.2), abs=1e-6)


def test_the_training_step_never_holds_all_logits():
  vocab, length = 20_000, 2048
  run = tiny_run(tiny_decoder(vocab_size=vocab))
  learner, params = Learner(run, supervised_objective(), optax.sgd(1.0)), run.params["policy"]
  batch, _ = next(pack([episode([1], np.zeros(length))], [1.0], length))
  compiled = learner.accumulate.lower(params, params, batch, {}, None).compile()
  assert compiled.memory_analysis().temp_size_in_bytes < 4 * vocab * length / 2
