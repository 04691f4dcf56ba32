import math

import chex
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rl_lm.objectives import CRITERIA, policy_objective, trust_region
from tests.objectives.packing import by_episode, differentiate, means, pack


def with_kl(kl):
  return dict(logprob=np.full(len(kl), -1.0), sampler_kl=kl)


def with_ratios(ratios):
  """The old log-prob equals the current one, which must not hide the mismatch."""
  logprob = np.log(ratios) - 1
  return dict(logprob=logprob, old_logprob=logprob, sampler_logprob=-1.0)


def verdicts(region, episodes, transform=lambda f: f):
  stats, batch = pack(episodes)
  accepted = np.asarray(transform(region.accept)(stats, batch))
  assert not accepted[~batch.mask].any()
  # `item` fails unless all of an episode's tokens share one verdict.
  return [np.unique(tokens).item() for tokens in by_episode(accepted, batch)]


def test_max_on_worked_values(transform):
  near, far = (np.sum(0.5 * np.log(0.5 / np.array([p, 1 - p]))) for p in (0.6, 0.7))
  assert_allclose([near, far], [0.020411, 0.087177], atol=1e-6)
  episodes = [with_kl([near, near, 0]), with_kl([0, 0, far])]
  assert verdicts(trust_region("max"), episodes, transform) == [True, False]


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
  "criterion, below, above",
  [("max", [0.049, 0.049], [0.051, 0]), ("avg", [0.0019, 0], [0.0011, 0.0011])],
)
def test_default_thresholds(criterion, below, above, exact):
  make = with_kl if exact else lambda kl: with_ratios(np.exp(np.sqrt(2 * np.array(kl))))
  region = trust_region(criterion if exact else f"sampled_{criterion}")
  assert verdicts(region, [make(below), make(above)]) == [True, False]


@pytest.mark.parametrize("criterion", ["combined", "sampled_combined"])
def test_combined_needs_both_limits_to_hold(criterion):
  """Over 100 tokens, one spike can break the limit on the maximum and leave the mean within its."""
  kl = np.zeros((4, 100))
  kl[:2, 0], kl[2:] = [0.099, 0.101], [[0.0019], [0.0021]]
  episodes = [with_ratios(np.exp(np.sqrt(2 * row))) | dict(sampler_kl=row) for row in kl]
  accepted = jax.jit(trust_region(criterion).accept)(*pack(episodes, shape=(4, 101)))
  assert_array_equal(accepted.sum(axis=1), [100, 0, 100, 0])


def test_sampled_max_is_an_interval_of_ratios(transform):
  ratios = [0.728883, 0.728903, 1.371933, 1.371953]
  episodes = [with_ratios([1, ratio]) for ratio in ratios]
  assert verdicts(trust_region("sampled_max"), episodes, transform) == [False, True, True, False]


@pytest.mark.parametrize(
  "criterion, constants, ratios, score",
  [
    ("sampled_avg", {}, [2], 0.306853),
    ("sampled_avg", {}, [0.5, 1], 0.193147 / 2),
    ("ser", {}, [1.2, 0.9, 2], 0.433333),
    ("ln_trm", dict(max_tv=0.1, max_kl=0.02), [1.2, 0.9, 2], 0.158579),
    ("ln_trm", dict(max_tv=0.01, max_kl=0.02), [1.2, 0.9, 2], 0.5 / 3),
    ("ln_trm", dict(max_tv=1, max_kl=2), [1.2, 0.9, 2], 0.15),
    ("ln_trm", {}, [1.2], 0.2),
  ],
)
def test_worked_scores(criterion, constants, ratios, score):
  for margin in (-2e-6, 2e-6):
    region = trust_region(criterion, mean_threshold=score + margin, **constants)
    assert verdicts(region, [with_ratios(ratios)]) == [margin > 0]


@pytest.mark.parametrize("criterion", CRITERIA)
def test_equal_policies_pass_and_a_broken_episode_fails_alone(criterion, transform):
  good = with_ratios([1, 1]) | dict(sampler_kl=0.0, reference_logprob=-2.0)
  episodes = [good] * 8
  for index, value in enumerate([np.nan, np.inf, -np.inf]):
    episodes[index] = good | dict(logprob=[value, -1], sampler_kl=[abs(value), 0], entropy=value)
  region = trust_region(criterion)
  assert verdicts(region, episodes, transform) == [False] * 3 + [True] * 5

  objective = policy_objective(trust_region=region, kl_coefficient=0.1, entropy_coefficient=0.1)
  loss, _, gradient = differentiate(objective)(*pack(episodes))
  chex.assert_tree_all_finite((loss, gradient))


def test_rejection_removes_every_term_and_keeps_the_denominator(transform):
  objective = policy_objective(
    ratio_to="sampler",
    clip_low=math.inf,
    clip_high=math.inf,
    reduction="sequence_sum",
    kl_coefficient=0.1,
    entropy_coefficient=0.1,
    trust_region=trust_region("max"),
  )
  run = transform(differentiate(objective))

  def totals(*kls):
    episode = with_ratios([1.5, 0.5, 2]) | dict(reference_logprob=-2.0, entropy=1.0)
    loss, _, gradient = run(*pack([episode | dict(sampler_kl=kl) for kl in kls], "sequence_sum"))
    assert not gradient.sampler_kl.any()
    return np.array([loss, gradient.logprob.sum(), gradient.entropy.sum()])

  assert totals(0, 0).all()
  assert_allclose(totals(0, 1), totals(0, 0) / 2, rtol=1e-6)
  assert_array_equal(totals(1, 1), 0)


def test_an_episode_that_the_sampler_did_not_draw_is_neither_judged_nor_measured():
  far = with_ratios([3, 3]) | dict(sampler_kl=1.0)
  stats, batch = pack([far | dict(off_policy=flag) for flag in (0, 1)])
  objective = policy_objective(trust_region=trust_region("max"))
  _, metrics, gradient = differentiate(objective)(stats, batch)
  assert_array_equal(gradient.logprob[batch.mask], [0, 0, -0.25, -0.25])
  assert_array_equal([metrics["acceptance"], metrics["sampler_kl"]], [(0, 1), (2, 2)])


def test_metrics_show_that_the_long_episode_was_dropped(transform):
  episodes = [
    with_ratios(np.exp([0.1])) | dict(sampler_kl=0.01, sampler_tv=0.1),
    with_ratios(np.exp([0, 0, -0.9])) | dict(sampler_kl=[0, 0, 0.39], sampler_tv=[0, 0, 0.5]),
  ]
  objective = policy_objective(trust_region=trust_region("max"))
  _, metrics, _ = transform(differentiate(objective))(*pack(episodes))
  expected = dict(acceptance=0.5, token_acceptance=0.25, mismatch=0.2, accepted_mismatch=0.1)
  expected |= dict(sampler_kl=0.1, sampler_tv=0.15, clip_low_fraction=0, clip_high_fraction=0)
  assert means(metrics) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("length, acceptance", [(100, 0.905), (4096, 0.017)])
def test_rare_spikes_cost_long_episodes_more(length, acceptance):
  """Each token has one chance in a thousand of a spike, and all other tokens are slightly off."""
  rows, rng = 400, np.random.default_rng(0)
  spikes = rng.random((rows, length)) < 1e-3
  episodes = [with_ratios(np.where(row, 50, 1.001)) for row in spikes]
  objective = policy_objective(trust_region=trust_region("sampled_max"))
  stats, batch = pack(episodes, shape=(rows, length + 1))
  metrics = means(jax.jit(objective.loss)(stats, batch, objective.coefficients)[1])
  assert metrics["acceptance"] == pytest.approx(np.mean(~spikes.any(axis=1)))
  assert abs(metrics["acceptance"] - acceptance) < 3 * (acceptance * (1 - acceptance) / rows) ** 0.5
  assert metrics["accepted_mismatch"] < 1.1e-3 and metrics["mismatch"] > 3e-3


@pytest.mark.parametrize(
  "criterion, options, message",
  [
    ("min", {}, "Choose from: max, avg"),
    ("max", dict(mean_threshold=0.1), "does not use mean_threshold"),
    ("ser", dict(max_threshold=0.1), "does not use max_threshold"),
    ("combined", dict(max_kl=0.1), "does not use max_kl"),
    ("avg", dict(mean_threshold=0), "above 0"),
    ("max", dict(max_threshold=math.nan), "above 0"),
  ],
)
def test_bad_options_are_named(criterion, options, message):
  with pytest.raises(ValueError, match=message):
    trust_region(criterion, **options)


def test_an_exact_criterion_says_when_its_kl_is_missing():
  with pytest.raises(ValueError, match="sampler_kl"):
    verdicts(trust_region("max"), [with_ratios([1])])
