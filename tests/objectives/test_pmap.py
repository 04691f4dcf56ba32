"""Every loss gives the single-device value and gradient under `jax.pmap`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm import objectives as o
from tests.objectives.packing import pack
from tests.objectives.test_policy import random_episodes

# Limits at which each criterion accepts some of the episodes and rejects others.
LIMITS = {
  "max": dict(max_threshold=0.1),
  "avg": dict(mean_threshold=0.1),
  "combined": dict(max_threshold=0.1, mean_threshold=0.1),
  "sampled_max": dict(max_threshold=0.1),
  "sampled_avg": dict(mean_threshold=0.04),
  "sampled_combined": dict(max_threshold=0.1, mean_threshold=0.04),
  "ser": dict(mean_threshold=0.25),
  "ln_trm": dict(mean_threshold=0.25),
}
POLICIES = {
  "ppo": {},
  "to_sampler": dict(ratio_to="sampler", entropy_coefficient=0.1),
  "gspo": dict(ratio=o.gspo_ratio),
  "cispo": dict(surrogate=o.cispo_surrogate(cap=1.2)),
  "dual_clip": dict(surrogate=o.dual_clip_surrogate(cap=1.3)),
  "tic": dict(ratio=o.trajectory_ratio, surrogate=o.capped_surrogate()),
  "corrected": dict(surrogate=o.reinforce_surrogate, correction=o.truncated_importance(cap=1.2)),
  **{name: dict(kl_coefficient=0.1, kl_estimator=name) for name in o.KL_ESTIMATORS},
  **{name: dict(trust_region=o.trust_region(name, **LIMITS[name])) for name in o.CRITERIA},
}
ELEMENTWISE = {
  "bradley_terry_loss": lambda a, b: o.bradley_terry_loss(a, b, 0.8),
  "dpo_loss": lambda a, b: o.dpo_loss(a, b, label_smoothing=0.1),
  "ipo_loss": o.ipo_loss,
  "clipped_value_loss": lambda a, b: o.clipped_value_loss(a, b, a * b),
  "expectile_loss": o.expectile_loss,
}


def on_every_device(found, expected):
  for device in range(4):
    own = jax.tree.map(lambda x, i=device: np.asarray(x)[i], found)
    chex.assert_trees_all_close(own, expected, rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def steps():
  """All objectives in one program for each side, which compiles sooner than one for each."""

  def run(axis_name, stats, batch):
    built = {n: o.policy_objective(**x, axis_name=axis_name) for n, x in POLICIES.items()}
    built["supervised"] = o.supervised_objective(axis_name=axis_name)

    def loss(scale, objective):
      scaled = stats._replace(logprob=scale * jnp.nan_to_num(stats.logprob))
      return objective.loss(scaled, batch, objective.coefficients)

    results = {n: jax.value_and_grad(loss, has_aux=True)(1.01, x) for n, x in built.items()}
    return {n: (x, jax.lax.pmean(d, axis_name or ())) for n, (x, d) in results.items()}

  return jax.jit(lambda *x: run(None, *x)), jax.pmap(lambda *x: run("data", *x), "data")


@pytest.mark.parametrize("reduction", o.REDUCTIONS)
def test_objectives(steps, reduction):
  packed = pack(random_episodes(), reduction)
  expected = steps[0](*packed)
  on_every_device(steps[1](*jax.tree.map(lambda x: x[:, None], packed)), expected)
  for name in o.CRITERIA:
    accepted, episodes = expected[name][0][1]["acceptance"]
    assert 0 < accepted < episodes, name


def test_losses_on_pairs_and_values():
  assert set(ELEMENTWISE) == {name for name in o.__all__ if name.endswith("_loss")}
  pairs = np.float32(np.random.default_rng(0).normal(size=(2, 12)))

  def run(a, b):
    def mean(scale, loss):
      return loss(scale * a, b).mean()

    return {name: jax.value_and_grad(mean)(1.1, loss) for name, loss in ELEMENTWISE.items()}

  parallel = jax.pmap(lambda *x: jax.lax.pmean(run(*x), "data"), "data")
  on_every_device(parallel(*pairs.reshape(2, 4, 3)), jax.jit(run)(*pairs))
