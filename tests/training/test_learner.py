import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rl_lm import objectives, optim
from rl_lm.model.weights import load_weights, save_weights
from rl_lm.sampling import Request, SamplingParams
from rl_lm.training.learner import Learner
from rl_lm.training.metrics import means
from rl_lm.types import Objective
from tests.helpers import episode, picked, plain_logprobs, relative_error, tiny_decoder, tiny_run

PROMPTS = [tuple(range(start, start + 100)) for start in (0, 10, 20, 30)]
EPISODES = [
  episode(prompt, np.arange(length), advantage=advantage, sampler_logprob=-5)
  for prompt, length, advantage in zip(PROMPTS, (1, 2, 7, 30), (1, -0.5, 2, -1), strict=True)
]
# Each episode's weight per token, for lengths 1, 2, 7 and 30 and a limit of 50.
WEIGHTS = {
  "token_mean": [1 / 40] * 4,
  "sequence_mean": [1 / 4, 1 / 8, 1 / 28, 1 / 120],
  "sequence_sum": [1 / 4] * 4,
  "constant": [1 / 200] * 4,
  "constant_sum": [1 / 50] * 4,
}


def learner_for(run, objective=None, optimizer=None, temperature=1.0):
  objective = objective or objectives.policy_objective()
  learner = Learner(run, objective, optimizer or optax.adam(1e-2), temperature, max_new_tokens=50)
  run.coefficients = dict(objective.coefficients)
  run.optimizer_states["policy"] = learner.init_state(run.params["policy"])
  return learner


def plain_gradient(episodes, weights):
  """The policy gradient from whole sequences, one at a time."""
  run = tiny_run()

  def loss(params):
    logprobs = (plain_logprobs(run.decoder, params, e.context, e.tokens) for e in episodes)
    terms = zip(weights, episodes, logprobs, strict=True)
    return -sum(w * e.columns["advantage"] @ picked(p, e.tokens) for w, e, p in terms)

  return jax.jit(jax.grad(loss))(run.params["policy"])


@functools.cache
def expected_gradient(reduction):
  return plain_gradient(EPISODES, WEIGHTS[reduction])


@functools.cache
def expected_bound():
  """The sampled adaptive bound: 4 times the TVs of all positions but the last."""
  run, ratios = tiny_run(), np.ones((4, 30))
  for row, e in zip(ratios, EPISODES, strict=True):
    logprobs = plain_logprobs(run.decoder, run.params["policy"], e.context, e.tokens)
    row[: len(e.tokens)] = np.exp(picked(logprobs, e.tokens) + 5)
  tvs = np.maximum((1 - ratios).clip(0).mean(0), np.abs(1 - ratios).mean(0) / 2)
  return 4 * tvs[:-1].sum()


@pytest.mark.parametrize(
  ("mesh", "row_tokens", "microbatches"),
  [
    ((1, 1, 1), 512, 1),
    ((1, 1, 1), 256, 2),
    ((1, 1, 1), 128, 4),
    ((4, 1, 1), 512, 1),
    ((1, 2, 2), 128, 2),
  ],
)
def test_microbatches_and_devices_give_the_plain_gradient(mesh, row_tokens, microbatches):
  assert set(WEIGHTS) == set(objectives.REDUCTIONS)
  learner = learner_for(tiny_run(mesh=mesh, row_tokens=row_tokens))
  for reduction in WEIGHTS:
    learner.objective = dataclasses.replace(learner.objective, reduction=reduction)
    gradient, tallies = learner.gradient(EPISODES)
    assert len(tallies) == microbatches
    assert means(tallies)["bound/adaptive"] == pytest.approx(expected_bound(), rel=1e-4)
    assert relative_error(gradient, expected_gradient(reduction)) < 1e-5


@pytest.mark.parametrize("remat", [False, True])
def test_a_shared_prompt_gives_the_gradient_of_separate_copies(remat):
  group = [dataclasses.replace(e, context=PROMPTS[0]) for e in EPISODES]
  gradient, _ = learner_for(tiny_run(tiny_decoder(remat=remat))).gradient(group)
  assert relative_error(gradient, plain_gradient(group, WEIGHTS["token_mean"])) < 1e-5


def test_skipping_zero_advantages_changes_no_gradient_and_the_optimizer_still_steps():
  flat = episode(PROMPTS[0], np.arange(200), advantage=0, sampler_logprob=-5)
  learner = learner_for(tiny_run(row_tokens=128))
  gradient, tallies = learner.gradient([*EPISODES, flat])
  assert len(tallies) == 4
  assert relative_error(gradient, plain_gradient([*EPISODES, flat], [1 / 240] * 5)) < 1e-5
  learner.update(EPISODES)
  before = jax.tree.map(np.array, learner.run.params)
  assert means(learner.update([flat]))["grad_norm"] == 0
  assert relative_error(learner.run.params, before) > 0


def test_a_fully_masked_episode_is_not_in_the_denominator():
  masked = dataclasses.replace(EPISODES[3], chosen=np.zeros(30, bool))
  learner = learner_for(tiny_run(row_tokens=256))
  gradient, _ = learner.gradient([*EPISODES, masked])
  assert relative_error(gradient, expected_gradient("token_mean")) < 1e-5
  assert optax.tree.norm(learner.gradient([masked])[0]) == 0


@pytest.mark.parametrize(
  ("scale", "optimizer"),
  [
    (np.inf, optim.make_optimizer("adamw", 1e-2)),
    (1e15, optim.make_optimizer("adamw", 1e-2)),
    (1.0, optax.adam(1e-2, eps_root=-1.0)),  # A finite gradient, and the root of a negative.
  ],
)
def test_a_non_finite_update_changes_no_state(scale, optimizer):
  objective = Objective(lambda stats, batch, _: (jnp.sum(stats.logprob) * scale, {}))
  learner = learner_for(run := tiny_run(), objective, optimizer)
  before = jax.tree.map(np.array, (run.params, run.optimizer_states))
  assert means(learner.update(EPISODES[:1])) == {"skipped_updates": 1}
  jax.tree.map(np.testing.assert_array_equal, (run.params, run.optimizer_states), before)


def test_an_update_reuses_the_memory_of_the_old_state():
  learner = learner_for(run := tiny_run())
  old = jax.tree.leaves((run.params, run.optimizer_states))
  learner.update(EPISODES[:1])
  assert all(leaf.is_deleted() for leaf in old)


def test_moments_are_born_and_stay_sharded_like_their_weights():
  learner = learner_for(run := tiny_run(mesh=(1, 2, 2), row_tokens=128))
  wanted = jax.tree.map(lambda x: x.sharding, run.abstract_params)
  assert not wanted["layers"]["up_proj"]["kernel"].is_fully_replicated
  for _ in range(2):
    adam = run.optimizer_states["policy"][0]
    assert jax.tree.map(lambda x: x.sharding, [adam.mu, adam.nu]) == [wanted, wanted]
    learner.update(EPISODES)


def test_small_steps_from_a_bfloat16_checkpoint_add_up(tmp_path):
  run = tiny_run(tiny_decoder(jnp.bfloat16))
  run.params["policy"]["norm"]["scale"] = jnp.full(32, 0.02)
  save_weights(tmp_path, run.params["policy"], "bfloat16")
  run.params["policy"] = load_weights(tmp_path, run.abstract_params)
  start = np.array(run.params["policy"]["norm"]["scale"])
  learner = learner_for(run, optimizer=optim.make_optimizer("adamw", 1e-6))
  for _ in range(100):
    learner.update(EPISODES[2:3])
  moved = np.abs(run.params["policy"]["norm"]["scale"] - start)
  assert np.median(moved) == pytest.approx(1e-4, rel=0.02)
  state = run.params, run.optimizer_states, learner.gradient(EPISODES[2:3])[0]
  assert {leaf.dtype.name for leaf in jax.tree.leaves(state) if leaf.ndim} == {"float32"}


def test_exact_masking_rebuilds_the_distribution_of_the_policy_that_sampled():
  run, sampling = tiny_run(temperature=0.5), SamplingParams(6, temperature=0.5, keep_hidden=True)
  results = run.generate([Request((1, 2), (i,)) for i in range(8)], sampling)
  episodes = [
    episode((1, 2), done.tokens, advantage=1).with_columns(
      sampler_logprob=done.logprobs, sampler_hidden=done.hidden
    )
    for done in results
  ]

  def distributions():
    params = run.params["policy"]
    return np.array([plain_logprobs(run.decoder, params, (1, 2), e.tokens, 0.5) for e in episodes])

  def judge(threshold):
    region = objectives.trust_region("max", max_threshold=threshold)
    return learner_for(run, objectives.policy_objective(trust_region=region), temperature=0.5)

  run.params["reference"] = run.params["policy"]
  for model in ("policy", "reference"):
    np.testing.assert_allclose(run.logprobs(episodes, model)[0], results[0].logprobs, atol=1e-5)
  learner, old = judge(1e-4), distributions()
  head = learner.sampler_head()
  assert means(learner.update(episodes, head))["acceptance"] == 1

  kl = (np.exp(old) * (old - distributions())).sum(-1)
  metrics = means(judge(float(np.median(kl.max(1)))).gradient(episodes, head)[1])
  assert metrics["sampler_kl"] == pytest.approx(kl.mean(), rel=1e-4)
  assert metrics["acceptance"] == 0.5

  # The bounds cover rejected episodes too, but no observation, and nothing off the policy.
  episodes[0] = dataclasses.replace(episodes[0], off_policy=True)
  episodes[1:] = [dataclasses.replace(e, chosen=np.arange(6) != 2) for e in episodes[1:]]
  tv = np.abs(np.exp(old) - np.exp(distributions())).sum(-1) / 2
  kl, tv = (np.delete(x[1:], 2, axis=1) for x in (kl, tv))
  metrics = means(learner.gradient(episodes, head)[1])
  weights = [min(1, n * tv.max(), (n * kl.max() / 2) ** 0.5) for n in (4, 3, 2, 1, 0)]
  assert metrics["acceptance"] == 0
  assert metrics["bound/adaptive"] == pytest.approx(4 * tv.mean(0) @ weights, rel=1e-4)
  assert metrics["bound/classical_kl"] == pytest.approx(20 * kl.max(), rel=1e-4)
  assert metrics["divergence/sequence_kl"] == pytest.approx(kl.sum(1).mean(), rel=1e-4)
