import numpy as np
import pytest

from rl_lm.optim import DECAYS, make_schedule


@pytest.mark.parametrize(
  ("options", "rates"),
  [
    ({}, [8, 8, 8, 8, 8, 8]),
    ({"warmup_steps": 4}, [2, 4, 6, 8, 8, 8]),
    ({"warmup_steps": 8, "decay": "linear"}, [1, 2, 3, 4, 5, 6]),
    ({"warmup_steps": 2, "decay": "linear"}, [4, 8, 8, 6, 4, 2]),
    ({"warmup_steps": 2, "decay": "linear", "final_fraction": 0.5}, [4, 8, 8, 7, 6, 5, 4, 4]),
    ({"warmup_steps": 3, "decay": "cosine"}, [8 / 3, 16 / 3, 8, 8, 6, 2]),
  ],
)
def test_rates_over_six_steps(options, rates):
  np.testing.assert_allclose(make_schedule(8.0, 6, **options)(np.arange(len(rates))), rates, 1e-6)


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize(("total", "warmup"), [(1, 0), (1, 1), (2, 1), (100_000, 100)])
def test_neither_end_has_rate_zero(decay, total, warmup):
  schedule = make_schedule(1e-6, total, warmup_steps=warmup, decay=decay)
  assert schedule(0) > 0
  assert schedule(total - 1) > 0


@pytest.mark.parametrize("option", [{"decay": "step"}, {"warmup_steps": -1}, {"final_fraction": 2}])
def test_bad_options_are_named(option):
  with pytest.raises(ValueError, match=next(iter(option))):
    make_schedule(1.0, 10, **option)
