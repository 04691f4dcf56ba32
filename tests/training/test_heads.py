"""An objective's own heads, with PPO's critic as the case."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from rl_lm import load_config, objectives
from rl_lm.config import changed
from rl_lm.data.packing import pack
from rl_lm.model import lora
from rl_lm.model.attention import plain_attention
from rl_lm.objectives.critic import value_head
from rl_lm.training.annotators import needed_annotators
from rl_lm.training.learner import Learner
from rl_lm.training.metrics import means
from rl_lm.types import Layout, TokenStats
from tests.helpers import episode, relative_error, tiny_decoder, tiny_run

OBJECTIVE = value_head(coefficient=0.5, clip=np.inf, learning_rate=0.02)(
  objectives.policy_objective()
)
HEAD = {"weight": np.linspace(-0.2, 0.3, 32, dtype=np.float32), "bias": np.float32(0.1)}
EPISODES = [
  episode(range(100), range(n), advantage=0, sampler_logprob=-5, old_value=0, value_target=target)
  for n, target in ((3, 1.0), (30, -1.0))
]


def learner_for(run, head=None):
  learner = Learner(run, OBJECTIVE, optax.sgd(0.01))
  learner.start()
  run.coefficients = dict(OBJECTIVE.coefficients)
  if head:
    run.params["heads"] = jax.device_put(head, run.params["heads"]["bias"].sharding)
  return learner


def plain_values(decoder, params, e):
  """From one whole sequence: a token's value is read before that token."""
  ids = np.array([[*e.context, *e.tokens]])
  positions = jnp.arange(ids.size)[None]
  attend = plain_attention(Layout(0 * positions, 0 * positions, positions))
  hidden = decoder.forward(params, ids, positions, attend).hidden[0, len(e.context) - 1 : -1]
  return hidden @ params["heads"]["weight"] + params["heads"]["bias"]


@pytest.fixture(scope="module")
def expected():
  run = tiny_run()

  def loss(params):
    values = [plain_values(run.decoder, params, e) for e in EPISODES]
    errors = [v - e.columns["value_target"] for v, e in zip(values, EPISODES, strict=True)]
    return 0.5 * jnp.mean(jnp.concatenate(errors) ** 2 / 2), values

  return jax.jit(jax.grad(loss, has_aux=True))(run.params["policy"] | {"heads": HEAD})


@pytest.mark.parametrize(("mesh", "row_tokens"), [((1, 1, 1), 128), ((1, 2, 2), 256)])
def test_values_and_gradients_are_those_of_whole_sequences(expected, mesh, row_tokens):
  gradient, values = expected
  run = tiny_run(mesh=mesh, row_tokens=row_tokens)
  found, _ = learner_for(run, HEAD).gradient(EPISODES)
  assert relative_error(found["heads"], gradient["heads"]) < 1e-4
  assert relative_error(found["layers"], gradient["layers"]) < 1e-4
  assert relative_error(run.outputs(EPISODES, OBJECTIVE)["value"], values) < 1e-4


@pytest.mark.parametrize("staleness", [0, 1])
def test_old_values_are_the_learners_and_a_stale_batchs_old_logprobs_the_samplers(
  expected, staleness
):
  run, columns = tiny_run(row_tokens=128), {}
  learner_for(run, HEAD)
  config = changed(load_config("ppo"), {"rollout.max_staleness": staleness})
  for annotate in needed_annotators(config, OBJECTIVE):
    columns |= annotate(EPISODES, run)
  assert relative_error(columns["old_value"], expected[1]) < 1e-4
  old = [e.columns["sampler_logprob"] for e in EPISODES] if staleness else run.logprobs(EPISODES)
  assert relative_error(columns["old_logprob"], old) < 1e-5


@pytest.mark.parametrize(("clip", "loss"), [(0.2, 0.045), (0.5, 0.005)])
def test_a_value_gains_nothing_by_moving_past_the_clip(clip, loss):
  one = episode([1], [1], advantage=0, sampler_logprob=0, old_value=0.5, value_target=1)
  [(batch, _)] = pack([one], np.ones(1), 128, 1)
  zeros = jnp.zeros(batch.mask.shape)
  objective = value_head(coefficient=2, clip=clip)(objectives.policy_objective())
  stats = TokenStats(zeros, zeros, heads={"value": zeros + 0.9})
  assert_allclose(objective.loss(stats, batch, objective.coefficients)[0], 2 * loss, rtol=1e-5)


def test_under_lora_the_head_learns_and_the_base_stays():
  run = tiny_run(tiny_decoder(lora_rank=2), row_tokens=256)
  frozen, learner = jax.device_get(lora.split(run.params["policy"])[1]), learner_for(run)
  losses = [means(learner.update(EPISODES))["value_loss"] for _ in range(10)]
  assert_allclose(losses[0], 0.5)  # Values start at 0.
  assert losses[-1] < 0.25
  assert relative_error(lora.split(run.params["policy"])[1], frozen) == 0


def test_an_update_that_is_not_finite_leaves_the_head_alone():
  run = tiny_run(row_tokens=128)
  broken = [EPISODES[0].with_columns(value_target=np.full(3, np.nan, np.float32))]
  assert means(learner_for(run, HEAD).update(broken)) == {"skipped_updates": 1}
  assert relative_error(run.params["heads"], HEAD) == 0
