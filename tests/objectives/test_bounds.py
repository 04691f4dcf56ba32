import numpy as np
import pytest

from rl_lm.objectives import error_bounds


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
    gain, surrogate, known = enumerate_responses(sampler, policy, rng.random(3**length))
    assert abs(gain - surrogate) <= min(error_bounds(**known).values()) + 1e-12


def test_one_token_has_no_error():
  assert error_bounds(1, 0.3, 0.3)["unified"] == 0


def test_the_adaptive_bounds_contain_the_others_as_worst_cases():
  bounds = error_bounds(300, 0.02, 0.5)
  assert bounds["adaptive_kl"] == pytest.approx(bounds["pinsker_marginal_kl"])
  assert bounds["adaptive_tv"] == pytest.approx(bounds["coupling"])


def test_a_negative_divergence_is_refused():
  with pytest.raises(ValueError, match="KL"):
    error_bounds(3, -0.1, 0.1)
