import jax
import numpy as np
import pytest

from rl_lm.optim import retraction
from tests.optim.helpers import defect, gaussian, nearest_frame

FRAME = nearest_frame(gaussian(96, 64))
SIGNS = np.sign(gaussian(96, 64, seed=1, dtype=np.float64))


@pytest.mark.parametrize(("step", "iterations"), [(1e-5, 2), (1e-3, 3), (1e-2, 5)])
def test_float64_matches_the_svd_in_few_iterations(step, iterations):
  x = FRAME + step * SIGNS
  with jax.enable_x64():
    frame, report = retraction.retract(x)
  np.testing.assert_allclose(frame, nearest_frame(x), rtol=0, atol=1e-13)
  assert defect(frame) < 1e-13
  assert (report.iterations, report.fallbacks) == (iterations, 0)


def test_four_iterations_bring_every_entry_of_the_defect_below_1e_13(monkeypatch):
  # The fifth iteration above is for the spectral norm, which is still 6e-13 here.
  monkeypatch.setattr(retraction, "_TOLERANCE_ULPS", 1e5)
  with jax.enable_x64():
    frame, report = retraction._retract_together(FRAME + 1e-2 * SIGNS)
    assert report.iterations == 4
    np.testing.assert_allclose(frame.T @ frame, np.eye(64), rtol=0, atol=1e-13)


def test_each_frame_of_a_stack_does_only_the_work_it_needs():
  x = np.float32([FRAME + step * SIGNS for step in (0, 1e-6, 1e-4, 1e-3, 1e-2, 0.1, 1e12)])
  frames, report = retraction.retract(x)
  np.testing.assert_allclose(frames, nearest_frame(x), rtol=0, atol=5e-6)
  assert defect(frames) < 1e-5
  np.testing.assert_array_equal(report.iterations, [1, 1, 1, 2, 3, 2, 2])
  np.testing.assert_array_equal(report.fallbacks, [0, 0, 0, 0, 0, 1, 1])


def test_the_fallback_handles_a_step_at_which_newton_schulz_fails():
  x = plain = FRAME + 0.1 * SIGNS
  assert np.linalg.norm(x, 2) > np.sqrt(3)
  with np.errstate(all="ignore"):
    for _ in range(30):
      plain = plain @ (3 * np.eye(64) - plain.T @ plain) / 2
  assert not np.allclose(plain, nearest_frame(x), atol=1e-2)
  with jax.enable_x64():
    frame, report = retraction.retract(x)
  np.testing.assert_allclose(frame, nearest_frame(x), rtol=0, atol=1e-13)
  assert report.fallbacks == 1


def test_the_svd_is_executed_only_for_frames_that_need_it(monkeypatch):
  calls, polar = [], retraction.polar

  def counted(x):
    jax.debug.callback(lambda: calls.append(1))
    return polar(x)

  monkeypatch.setattr(retraction, "polar", counted)
  x = np.float32([FRAME + step * SIGNS for step in (1e-5, 0.1, 1e-3, np.nan)])
  frames, _ = jax.block_until_ready(retraction.retract(x))  # A new shape, so it is traced anew.
  jax.effects_barrier()
  assert len(calls) == 1
  assert np.isnan(frames[3]).all()


def test_a_collapsed_column_is_restored():
  frame, report = retraction.retract(np.float32(FRAME * (np.arange(64) > 0)))
  assert defect(frame) < 1e-5
  assert report.fallbacks == 1


@pytest.mark.parametrize("move", [1.2e-4 * SIGNS, 2e-5 * np.outer(SIGNS[:, 0], SIGNS[0])])
def test_the_reported_error_is_near_the_real_one(move):
  frame, report = retraction.retract(np.float32(FRAME + move))
  assert 0.5 * defect(frame) - 5e-7 < report.error < 3 * defect(frame)
