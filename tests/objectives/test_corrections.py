import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rl_lm.objectives import policy_objective
from rl_lm.objectives.corrections import truncated_importance
from rl_lm.objectives.ratios import effective_shares
from tests.objectives.packing import differentiate, means, pack


def episode(log_weights, **columns):
  return (
    dict(logprob=[-2.0] * len(log_weights), sampler_logprob=-2 - np.array(log_weights)) | columns
  )


def run(episodes, correction, **options):
  """Returns the metrics and each token's slope, which is minus its weight when the ratio is 1."""
  stats, batch = pack(episodes)
  objective = policy_objective(correction=correction, **options)
  _, metrics, gradient = differentiate(objective)(stats, batch)
  return means(metrics), gradient.logprob[batch.mask] * batch.mask.sum()


@pytest.mark.parametrize(
  "options, weights, truncated",
  [
    ({}, [1.1052, 2, 0.6065, 2], 2 / 4),
    (dict(floor=0.8), [1.1052, 2, 0.8, 2], 3 / 4),
    (dict(outside="zero"), [1.1052, 0, 0.6065, 0], 2 / 4),
    (dict(level="sequence"), [1.8221] * 3 + [2], 1 / 2),
    (dict(level="sequence", outside="zero"), [1.8221] * 3 + [0], 1 / 2),
  ],
)
def test_worked_weights(options, weights, truncated):
  metrics, slopes = run([episode([0.1, 1, -0.5]), episode([200])], truncated_importance(**options))
  assert_allclose(-slopes, weights, atol=5e-5)
  assert metrics["importance_truncated_fraction"] == truncated
  counted = np.array(weights[2:] if "level" in options else weights)
  share = counted.sum() ** 2 / (len(counted) * (counted**2).sum())
  assert_allclose(metrics["importance_weight"], counted.mean(), atol=5e-5)
  assert_allclose(effective_shares(metrics)["importance_weight_effective_share"], share, atol=5e-5)


def test_with_the_ratio_it_covers_the_gap_to_the_sampler_exactly_once():
  episodes = [episode([0.1, 1, -0.5], old_logprob=[-1.0, -2.5, -2.2])]
  unclipped = dict(clip_low=math.inf, clip_high=math.inf)
  _, slopes = run(episodes, truncated_importance(cap=math.inf), **unclipped)
  assert_allclose(-slopes, np.exp([0.1, 1, -0.5]), rtol=1e-6)
  with pytest.raises(ValueError, match="count it twice"):
    policy_objective(correction=truncated_importance(), ratio_to="sampler")


def test_the_kl_term_is_not_weighted():
  episodes = [episode([0.1, 1, -0.5], reference_logprob=-1.0, advantage=0.0)]
  _, slopes = run(episodes, truncated_importance(), kl_coefficient=1)
  assert_allclose(slopes, -1, rtol=1e-6)


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_an_episode_that_is_off_policy_on_purpose_keeps_its_weight(level):
  episodes = [episode([-0.5], off_policy=0), episode([np.nan, 5], off_policy=1)]
  metrics, slopes = run(episodes, truncated_importance(level=level, outside="zero"))
  assert_allclose(-slopes, [0.6065, 1, 1], atol=5e-5)
  assert_allclose(metrics["importance_weight"], 0.6065, atol=5e-5)


@pytest.mark.parametrize(
  "option, value", [("cap", 0.2), ("cap", math.nan), ("floor", 2), ("level", "x"), ("outside", "x")]
)
def test_a_bad_option_is_named(option, value):
  with pytest.raises(ValueError, match=option):
    truncated_importance(**{option: value})
