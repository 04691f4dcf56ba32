import json

import numpy as np
import pytest

from rl_lm.merging import diagnose, kappa, linalg, spectral_drift, spectrum_swap
from tests.merging.test_baselines import FIRST, SECOND, close
from tests.merging.test_iso import TURNED, W0, rotation
from tests.optim.helpers import gaussian


def measure(*moves, **options):
  trees = [{"a": 1 + move[:2], "b": 1 + move[2:]} for move in (0 * FIRST, *moves)]
  return diagnose(trees[0], trees[1:], **options)


def test_worked_values():
  result = measure(FIRST, SECOND)
  assert result["experts"][0] == {
    "update_norm": pytest.approx(0.39**0.5),
    "relative_norm": pytest.approx((0.39 / 5) ** 0.5),
    "changed_share": 0.8,
    "spectral_drift": None,
    "kappa": None,
    "matrices": {},
  }
  (pair,) = result["pairs"]
  assert pair.pop("experts") == [0, 1]
  expected = {"conflict_norm": 0.072111, "conflict_rate": 0.4, "cosine": 0.238705}
  assert pair == pytest.approx(expected | {"scale_free_conflict": 0.172133}, abs=1e-6)
  assert measure(FIRST, threshold=0.25)["experts"][0]["changed_share"] == 0.4


def test_conflict_is_symmetric_and_grows_with_the_square_of_the_scale():
  (plain,), (scaled,) = measure(FIRST, SECOND)["pairs"], measure(3 * SECOND, 3 * FIRST)["pairs"]
  close(scaled["conflict_norm"], 9 * plain["conflict_norm"])
  close(scaled["scale_free_conflict"], plain["scale_free_conflict"])
  same, untouched, _ = measure(FIRST, FIRST, 0 * FIRST)["pairs"]
  assert (same["conflict_norm"], same["cosine"]) == (0, pytest.approx(1))
  assert (untouched["experts"], untouched["cosine"]) == ([0, 2], None)


def test_drift_and_kappa():
  stretched = np.diag([2.3, 0.6])
  close([spectral_drift(W0, stretched), kappa(W0, stretched)], [1, 2])
  # A turn by t moves the matrix by 2 sin(t / 2) |W|, and its diagonal by (1 - cos t) |W|.
  close([spectral_drift(W0, TURNED), kappa(W0, TURNED)], [0, 2 * np.sin(0.05) ** 2])
  assert np.isnan([spectral_drift(W0, W0), kappa(W0, W0)]).all()

  base = gaussian(100, 256)
  noisy = base + 1e-3 * np.random.default_rng(7).normal(size=base.shape)
  assert kappa(base, noisy) == pytest.approx(1, rel=0.35)
  assert spectral_drift(base, noisy) == pytest.approx(1 / 16, rel=0.2)


def test_medians_are_over_the_layers_that_changed():
  base = {"kernel": np.stack([W0] * 4)}
  expert = {"kernel": np.stack([W0, 1.5 * W0, TURNED, 0.5 * W0])}
  (found,) = json.loads(json.dumps(diagnose(base, [expert]), allow_nan=False))["experts"]
  assert list(found["matrices"]) == ["kernel/1", "kernel/2", "kernel/3"]
  close([found["spectral_drift"], found["kappa"]], [1, 2])
  assert diagnose(base, [expert], spectra=False)["experts"][0]["kappa"] is None


@pytest.mark.parametrize(("alpha", "spectrum"), [(0, [2, 1]), (0.25, [2.5, 1.5]), (1, [4, 3])])
def test_the_spectrum_swap(alpha, spectrum):
  def tree(values, scale):
    return {"kernel": rotation(0.4) @ np.diag(values) @ rotation(-1), "scale": np.full(2, scale)}

  swapped = spectrum_swap({"kernel": W0, "scale": np.ones(2)}, tree([4, 3], 5.0), alpha)
  close(swapped["kernel"], tree(spectrum, 5.0)["kernel"])
  close(swapped["scale"], 5)


@pytest.mark.parametrize("smallest", [0.5, 2e-3, 1e-7, 0])
def test_decompositions_are_accurate_at_any_condition_number(smallest):
  (u, _), (v, _) = (np.linalg.qr(gaussian(n, 6, dtype=np.float64)) for n in (20, 6))
  spectrum = np.linspace(1, smallest, 6)
  matrix, rank = (u * spectrum) @ v.T, np.count_nonzero(spectrum)
  left, found, right = linalg.svd(matrix.T)
  close([found, linalg.singular_values(matrix)], [spectrum] * 2, atol=1e-12)
  close([left.T @ left, right.T @ right], [np.eye(6)] * 2)
  close((left * found) @ right.T, matrix.T)
  close(linalg.polar(matrix), u[:, :rank] @ v[:, :rank].T, atol=1e-8)
