import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.studies.tic_grpo import Problem, slopes_of

UNCAPPED = {"capped.cap": math.inf}


@pytest.mark.parametrize(
  "name, keys, expected",
  [("tic_grpo", UNCAPPED, 0.288), ("grpo2", UNCAPPED, 0.24), ("tic_grpo", {}, 0.072)],
)
def test_two_tokens_that_share_a_logit(name, keys, expected):
  """The chance p of a one has gone from 0.5 to 0.6. The reward p^2 has the slope 2 p^2 (1 - p)."""
  problem = Problem(2, np.full(2, 0.5), np.full(2, 0.6))
  assert_allclose(problem.true_gradient().sum(), 0.288)
  assert_allclose(problem.moments(slopes_of(name, keys))[0].sum(), expected, atol=1e-6)


def test_counting_ones_gives_the_moments_over_every_single_response():
  problem = Problem(6, np.array([0.3, 0.5]), np.array([0.45, 0.55]))
  bits = np.array(list(itertools.product([0, 1], repeat=6))).reshape(-1, 2, 3)
  old, new = (
    np.where(bits, p[:, None], 1 - p[:, None]).prod(axis=(1, 2))
    for p in (problem.old, problem.current)
  )
  right = (bits[:, 0].sum(axis=1) >= 1) & (bits[:, 1].sum(axis=1) >= 2)
  each = (new / old * (right - old @ right))[:, None] * (bits.sum(axis=2) - 3 * problem.current)
  mean, variance = problem.moments(slopes_of("tic_grpo", UNCAPPED))
  assert_allclose([mean, problem.true_gradient()], [old @ each] * 2, rtol=1e-5)
  assert_allclose(variance, old @ ((each - old @ each) ** 2).sum(axis=1), rtol=1e-5)
