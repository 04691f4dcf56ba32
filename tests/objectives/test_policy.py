import math

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from rl_lm import objectives
from rl_lm.objectives import policy_objective, trust_region
from tests.objectives.packing import by_episode, differentiate, means, pack


def random_episodes(lengths=(1, 2, 7, 5, 3, 4)):
  """Off-policy episodes, of which the exact Max criterion rejects the second and the fifth."""
  rng = np.random.default_rng(0)
  episodes = []
  for index, length in enumerate(lengths):
    logprob = -rng.uniform(1, 3, length)
    others = ("old_logprob", "sampler_logprob", "reference_logprob")
    episodes.append(
      {name: logprob + rng.normal(0, 0.3, length) for name in others}
      | dict(logprob=logprob, advantage=rng.normal(), entropy=rng.uniform(size=length))
      | dict(sampler_kl=0.2 if index % 3 == 1 else 0.01, sampler_tv=0.1)
      | dict(mask=np.arange(length) != 2)
    )
  return episodes


def full_objective(**options):
  defaults = dict(kl_coefficient=0.1, entropy_coefficient=0.01, trust_region=trust_region("max"))
  return policy_objective(**defaults | options)


def test_loss_gradient_and_metrics_by_hand(transform):
  old = np.full(4, -2.0)
  episode = dict(logprob=old + np.log([1.25, 1.1, 0.7, 5]), advantage=[1, 1, -1, -1])
  stats, batch = pack([episode | dict(old_logprob=old, entropy=2.0)])
  objective = policy_objective(entropy_coefficient=0.5)
  loss, metrics, gradient = transform(differentiate(objective))(stats, batch)
  assert_allclose(loss, (-1.2 - 1.1 + 0.8 + 5) / 4 - 0.5 * 2, atol=1e-6)
  assert_allclose(gradient.logprob[batch.mask], np.array([0, -1.1, 0, 5]) / 4, atol=1e-6)
  assert_allclose(gradient.entropy[batch.mask], -0.5 / 4)
  assert means(metrics) == dict(clip_low_fraction=0.25, clip_high_fraction=0.25, mismatch=0)


@pytest.mark.parametrize(
  "ratio_to, columns, ratio",
  [("old", {"old_logprob": -1.1}, math.exp(0.1)), ("old", {}, 1), ("sampler", {}, math.exp(2))],
)
def test_the_ratios_denominator(ratio_to, columns, ratio):
  stats, batch = pack([dict(logprob=[-1.0], sampler_logprob=-3.0) | columns])
  objective = policy_objective(ratio_to=ratio_to, clip_low=math.inf, clip_high=math.inf)
  loss, _, gradient = differentiate(objective)(stats, batch)
  assert_allclose([loss, gradient.logprob.sum()], -ratio, rtol=1e-6)


def test_mismatch_lets_tokens_cancel_but_not_episodes(transform):
  stats, batch = pack(
    [
      dict(logprob=[-1.0, -1.0], sampler_logprob=[-1.3, -0.9]),
      dict(logprob=[-1.0], sampler_logprob=-0.5),
    ]
  )
  _, metrics, _ = transform(differentiate(policy_objective()))(stats, batch)
  assert_allclose(metrics["mismatch"], (0.1 + 0.5, 2), rtol=1e-6)


@pytest.mark.parametrize(
  "options",
  [
    {},
    dict(clip_low=0, clip_high=0),
    dict(ratio=objectives.gspo_ratio, clip_low=3e-4, clip_high=4e-4),
    dict(surrogate=objectives.cispo_surrogate()),
    dict(surrogate=objectives.dual_clip_surrogate()),
  ],
)
def test_on_policy_every_variant_is_reinforce(options):
  episodes = [dict(logprob=[-1.0, -2.0, -3.0], advantage=2), dict(logprob=[-0.5], advantage=-1)]
  stats, batch = pack(episodes, "sequence_mean")
  _, _, gradient = differentiate(policy_objective(**options))(stats, batch)
  assert_allclose(gradient.logprob[batch.mask], [-1 / 3, -1 / 3, -1 / 3, 1 / 2], rtol=1e-6)


def test_coefficients_change_without_tracing_again():
  stats, batch = pack(random_episodes())
  objective = full_objective()
  chex.clear_trace_counter()
  loss = jax.jit(chex.assert_max_traces(objective.loss, n=1))
  changes = dict(clip_low=math.inf, clip_high=0.01, kl=0.7, entropy=-0.3)
  before, _ = loss(stats, batch, objective.coefficients)
  for name, value in changes.items():
    after, _ = loss(stats, batch, objective.coefficients | {name: value})
    option = name if name.startswith("clip") else f"{name}_coefficient"
    rebuilt = full_objective(**{option: value})
    assert after != before
    assert_allclose(after, rebuilt.loss(stats, batch, rebuilt.coefficients)[0], atol=1e-6)


@pytest.mark.parametrize(
  "options, needs, coefficients",
  [
    ({}, {"old"}, set()),
    (dict(ratio_to="sampler"), set(), set()),
    (dict(kl_coefficient=0.1), {"old", "reference", "zero_advantages"}, {"kl"}),
    (dict(entropy_coefficient=-0.1), {"old", "zero_advantages"}, {"entropy"}),
    (dict(trust_region=trust_region("avg")), {"old", "sampler_distribution"}, set()),
    (dict(trust_region=trust_region("ser")), {"old"}, set()),
  ],
)
def test_an_objective_asks_for_exactly_what_it_uses(options, needs, coefficients):
  objective = policy_objective(reduction="constant", **options)
  flags = {name for name, value in vars(objective).items() if value is True}
  assert flags == {f"needs_{name}" for name in needs}
  assert set(objective.coefficients) == {"clip_low", "clip_high"} | coefficients
  assert objective.reduction == "constant"

  stats, batch = pack([episode | dict(advantage=0.0) for episode in random_episodes()])
  _, _, gradient = differentiate(objective)(stats, batch)
  assert any(leaf.any() for leaf in jax.tree.leaves(gradient)) == objective.needs_zero_advantages


@pytest.mark.parametrize("filler", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("criterion", [None, *objectives.CRITERIA])
def test_untrained_places_reach_no_value_or_gradient(criterion, filler):
  region = None
  if criterion:
    thresholds = dict.fromkeys(objectives.CRITERIA[criterion].thresholds, 0.15)
    region = trust_region(criterion, **thresholds)
  run = differentiate(full_objective(trust_region=region, ratio=objectives.gspo_ratio))
  result = run(*pack(random_episodes(), filler=filler))
  chex.assert_tree_all_finite(result)
  chex.assert_trees_all_equal(result, run(*pack(random_episodes(), filler=0.0)))
  assert result[2].logprob.any()


@pytest.mark.parametrize("kl_estimator", objectives.KL_ESTIMATORS)
def test_huge_log_ratios_leave_gradients_finite(kl_estimator, transform):
  episode = dict(
    logprob=[-1.0, -201, -1, -201],
    old_logprob=[-201, -1, -201, -1],
    reference_logprob=[-201, -1, -1, -1],
    advantage=[1, 1, -1, -1],
  )
  objective = policy_objective(kl_coefficient=0.1, kl_estimator=kl_estimator)
  chex.assert_tree_all_finite(transform(differentiate(objective))(*pack([episode])))


@pytest.mark.parametrize("reduction", objectives.REDUCTIONS)
def test_a_fully_masked_episode_changes_nothing(reduction):
  episodes = random_episodes()
  run = differentiate(full_objective(reduction=reduction))
  with_masked = [*episodes, episodes[-1] | dict(mask=False)]
  chex.assert_trees_all_equal(run(*pack(with_masked, reduction)), run(*pack(episodes, reduction)))


def test_a_fully_masked_batch_gives_zero(transform):
  stats, batch = pack([episode | dict(mask=False) for episode in random_episodes()])
  for leaf in jax.tree.leaves(transform(differentiate(full_objective()))(stats, batch)):
    assert_array_equal(leaf, 0)


def test_microbatches_and_packing_change_nothing():
  run = jax.jit(differentiate(full_objective()))
  stats, batch = pack(random_episodes(), "sequence_mean")
  loss, metrics, gradient = run(stats, batch)

  spread = pack(random_episodes(), "sequence_mean", shape=(8, 12))
  halves = [run(*jax.tree.map(lambda x, i=i: x[i : i + 4], spread)) for i in (0, 4)]
  totals = jax.tree.map(np.add, halves[0][:2], halves[1][:2])
  chex.assert_trees_all_close(totals, (loss, metrics), atol=1e-6)
  joined = np.concatenate([half[2].logprob for half in halves])
  chex.assert_trees_all_close(by_episode(joined, spread[1]), by_episode(gradient.logprob, batch))


@pytest.mark.parametrize("build", [full_objective, objectives.supervised_objective])
def test_four_devices_equal_one(build):
  stats, batch = pack(random_episodes())

  def step(objective, shift, stats, batch):
    def loss(shift):
      shifted = stats._replace(logprob=stats.logprob + shift)
      return objective.loss(shifted, batch, objective.coefficients)

    return jax.value_and_grad(loss, has_aux=True)(shift)

  expected = jax.jit(lambda *args: step(build(), *args))(0.1, stats, batch)
  parallel = build(axis_name="data")

  def pmap_step(stats, batch):
    result, gradient = step(parallel, 0.1, stats, batch)
    return result, jax.lax.pmean(gradient, "data")

  results = jax.pmap(pmap_step, "data")(*jax.tree.map(lambda x: x[:, None], (stats, batch)))
  for device in range(4):
    result = jax.tree.map(lambda x, i=device: np.asarray(x)[i], results)
    chex.assert_trees_all_close(result, expected, atol=1e-6)

  sharded = jax.shard_map(
    lambda *args: step(parallel, *args),
    mesh=Mesh(np.array(jax.devices()[:4]), "data"),
    in_specs=(PartitionSpec(), PartitionSpec("data"), PartitionSpec("data")),
    out_specs=PartitionSpec(),
  )
  chex.assert_trees_all_close(jax.jit(sharded)(0.1, stats, batch), expected, atol=1e-6)


@pytest.mark.parametrize(
  "option, value",
  [
    ("clip_low", -0.1),
    ("clip_high", math.nan),
    ("ratio_to", "reference"),
    ("reduction", "mean"),
    ("kl_coefficient", -1),
    ("kl_estimator", "k4"),
    ("entropy_coefficient", math.inf),
  ],
)
def test_a_bad_option_is_named(option, value):
  with pytest.raises(ValueError, match=option):
    policy_objective(**{option: value})
