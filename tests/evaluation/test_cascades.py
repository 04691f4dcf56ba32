import pytest

from rl_lm.errors import UserError
from rl_lm.evaluation.cascades import cascade, self_cascade


def test_cascade():
  assert cascade([0.6, 0.7, 0.8], [0.01, 0.05, 0.2]) == pytest.approx((0.951, 0.049, 0, 1.4875))


def test_self_cascade():
  assert self_cascade(0.3, 0.1, 4) == pytest.approx((0.6528, 0.2176, 0.1296, 2.176))
  assert self_cascade(0, 0, 4) == (0, 0, 1, 4)


@pytest.mark.parametrize(
  ("budget", "expected"), [(1, (0.5, 0.035)), (4, (0.6484, 0.0905)), (64, (0.8225, 0.1775))]
)
def test_problems_are_averaged_last(budget, expected):
  assert self_cascade([0.9, 0.1], [0.02, 0.05], budget)[:2] == pytest.approx(expected, abs=1e-4)


def test_impossible_rates_are_refused():
  with pytest.raises(UserError, match="at most 1"):
    cascade([0.7], [0.4])
