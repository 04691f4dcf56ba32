import itertools

import numpy as np
import pytest

from rl_lm.objectives import error_bounds, estimate_bounds


def enumerate_responses(sampler, policy, rewards):
  """Returns the exact gain in reward, the surrogate, and the arguments of `error_bounds`.

  A policy is a list whose t-th entry has shape [V^t, V]: a distribution for each prefix.
  """
  reach, policy_reach, ratio_sum = np.ones(1), np.ones(1), np.zeros(1)
  max_kl = max_tv = sequence_kl = 0
  mean_tv = []
  for p, q in zip(sampler, policy, strict=True):
    kl, tv = np.sum(p * np.log(p / q), axis=1), np.abs(p - q).sum(axis=1) / 2
    max_kl, max_tv = max(max_kl, kl.max()), max(max_tv, tv.max())
    sequence_kl += reach @ kl
    mean_tv.append(reach @ tv)
    reach, policy_reach = (reach[:, None] * p).ravel(), (policy_reach[:, None] * q).ravel()
    ratio_sum = (ratio_sum[:, None] + q / p - 1).ravel()
  known = dict(length=len(policy), max_kl=max_kl, sequence_kl=sequence_kl, max_tv=max_tv)
  known |= dict(sequence_tv=np.abs(reach - policy_reach).sum() / 2, mean_tv=np.array(mean_tv))
  return (policy_reach - reach) @ rewards, (reach * ratio_sum) @ rewards, known


@pytest.mark.parametrize(
  "name, kl_only, with_tv",
  [
    ("classical_kl", 1677.312, 1677.312),
    ("classical_tv", 1677.312, 838.656),
    ("coupling", 113.838, 79.910),
    ("pinsker_marginal_kl", 34.946, 34.946),
    ("pinsker_marginal_tv", 34.946, 24.711),
    ("mixed_kl", 8.192, 8.192),
    ("mixed_tv", 8.192, 4.096),
    ("adaptive", 34.946, 24.711),
    ("unified", 8.192, 4.096),
  ],
)
def test_the_papers_example(name, kl_only, with_tv):
  assert error_bounds(4096, 1e-4, 0.01)[name] == pytest.approx(kl_only, abs=5e-4)
  bounds = error_bounds(4096, 1e-4, 0.01, max_tv=5e-3, sequence_tv=0.05)
  assert bounds[name] == pytest.approx(with_tv, abs=5e-4)


def test_three_biased_coins():
  sampler, policy = ([np.tile([p, 1 - p], (2**t, 1)) for t in range(3)] for p in (0.5, 0.6))
  gain, surrogate, known = enumerate_responses(sampler, policy, np.eye(8)[0])
  assert (gain, surrogate) == pytest.approx((0.091, 0.075))
  values = known | error_bounds(**known)
  expected = dict(max_kl=0.020411, max_tv=0.1, sequence_kl=0.061233, sequence_tv=0.148)
  expected |= dict(classical_kl=0.122466, classical_tv=0.12, coupling=0.12)
  expected |= dict(pinsker_marginal_kl=0.098553, pinsker_marginal_tv=0.097556)
  expected |= dict(mixed_kl=0.212117, mixed_tv=0.1776, adaptive=0.097147, unified=0.097147)
  assert {name: values[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("length", range(1, 6))
def test_no_bound_is_below_the_true_error(length):
  rng = np.random.default_rng(length)
  for step in np.geomspace(1e-3, 1, 40):
    sampler, other = ([rng.dirichlet(np.ones(3), 3**t) for t in range(length)] for _ in range(2))
    policy = [(1 - step) * p + step * q for p, q in zip(sampler, other, strict=True)]
    gains, surrogates, known = enumerate_responses(sampler, policy, np.eye(3**length))
    # The error is linear in the rewards, so the worst pays 1 wherever a response adds to it.
    worst = max((sign * (gains - surrogates)).clip(0).sum() for sign in (1, -1))
    unknown_maxima = known | dict(max_kl=np.inf, max_tv=None)
    only_kl = {name: known[name] for name in ("length", "max_kl", "sequence_kl")}
    for given in (known, unknown_maxima, only_kl):
      assert all(worst <= bound + 1e-12 for bound in error_bounds(**given).values())


def test_one_token_has_no_error():
  assert error_bounds(1, 0.3, 0.3)["unified"] == 0


def test_the_adaptive_bounds_contain_the_others_as_worst_cases():
  bounds = error_bounds(300, 0.02, 0.5)
  assert bounds["adaptive_kl"] == pytest.approx(bounds["pinsker_marginal_kl"])
  assert bounds["adaptive_tv"] == pytest.approx(bounds["coupling"])


@pytest.mark.parametrize(
  "wrong", [dict(max_kl=-0.1), dict(max_tv=np.nan), dict(sequence_tv=-1), dict(mean_tv=np.ones(1))]
)
def test_an_impossible_divergence_is_refused(wrong):
  with pytest.raises(ValueError, match=f"KL|{next(iter(wrong))}"):
    error_bounds(**dict(length=3, max_kl=0.1, sequence_kl=0.1) | wrong)


# A fair coin draws each of the eight responses once, so their means are the expectations.
COINS = [np.log(ratios) for ratios in itertools.product((1.2, 0.8), repeat=3)]


def test_estimates_from_every_response_are_the_true_bounds():
  found = estimate_bounds(COINS, [np.full(3, 0.020410997)] * 8, [np.full(3, 0.1)] * 8)
  expected = {"divergence/sequence_kl": 0.061233, "divergence/sequence_tv": 0.148}
  expected |= {"bound/classical_kl": 0.122466, "bound/pinsker_marginal_tv": 0.097556}
  expected |= {"bound/mixed_kl": 0.212117, "bound/mixed_tv": 0.1776, "bound/unified": 0.097147}
  assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_sampled_estimates_assume_the_worst_of_the_maxima():
  expected = {"divergence/sequence_kl": 0.061233, "divergence/sequence_tv": 0.148}
  expected |= {"bound/mixed_kl": 12 * (0.061233 / 2) ** 0.5, "bound/mixed_tv": 12 * 0.148}
  expected |= {"bound/adaptive": 4 * (0.1 + 0.1), "bound/unified": 0.8}
  assert estimate_bounds(COINS) == pytest.approx(expected, abs=1e-5)


def test_an_episode_has_no_divergence_after_its_end():
  tvs = [np.array([0.1, 0.2, 0.05]), np.array([0.3])]
  kls = [np.array([0.1, 0.2, -1e-9]), np.array([0.5])]
  found = estimate_bounds([np.log([0.5, 1, 1]), np.zeros(1)], kls, tvs)
  # The mean TVs are 0.2, 0.1 and 0.025, and the weights min(0.6, 0.707), min(0.3, 0.5) and 0.
  assert found["bound/adaptive"] == pytest.approx(4 * (0.2 * 0.6 + 0.1 * 0.3))
  names = ("max_kl", "max_tv", "sequence_kl", "sequence_tv")
  assert [found[f"divergence/{name}"] for name in names] == pytest.approx([0.5, 0.3, 0.4, 0.25])


@pytest.mark.filterwarnings("error")
def test_estimates_from_extreme_ratios():
  tvs = [estimate_bounds([np.full(2, x)])["divergence/sequence_tv"] for x in (-900, 0.1, 900)]
  assert tvs == pytest.approx([1, np.expm1(0.2) / 2, 1])
  assert estimate_bounds([np.array([0, np.nan])]) == estimate_bounds([np.zeros(0)]) == {}
