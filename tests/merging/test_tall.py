import tracemalloc

import numpy as np
import pytest

from rl_lm.merging import diagnose, merge, spectrum_swap, tall

RANDOM = np.random.default_rng(0)
BASE = RANDOM.normal(size=(300, 8)) * np.geomspace(1, 0.02, 8)
FIRST, SECOND = BASE + 1e-3 * RANDOM.normal(size=(2, *BASE.shape))
FEW_ROWS = np.where(np.arange(300)[:, None] < 2, SECOND, BASE)

USES = {
  "iso": lambda base, experts: merge(base, experts, "iso")["embed"],
  "tsv": lambda base, experts: merge(base, experts, "tsv")["embed"],
  "orthomerge": lambda base, experts: merge(base, experts, "orthomerge", density=0.3)["embed"],
  "swap": lambda base, experts: spectrum_swap(base, experts[-1], 0.25)["embed"],
  "diagnose": lambda base, experts: [
    list(expert["matrices"].get("embed", {}).values())
    for expert in diagnose(base, experts)["experts"]
  ][-1],
}


def use(name, base, *experts):
  return USES[name]({"embed": base}, [{"embed": expert} for expert in experts])


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize(
  "matrices",
  [
    (BASE, FIRST, SECOND),
    (BASE, BASE, SECOND),
    (BASE, FIRST, FEW_ROWS),
    (BASE, FIRST, FIRST),
    (BASE, FIRST, BASE @ np.linalg.qr(np.eye(8) + 0.01 * RANDOM.normal(size=(8, 8)))[0]),
    (BASE * (np.arange(8) < 7), FIRST, SECOND),
  ],
  ids=["plain", "untouched", "few_rows", "twice", "same_columns", "singular_base"],
)
def test_condensing_changes_no_result(monkeypatch, name, matrices):
  monkeypatch.setattr(tall, "_ROWS", 128)
  condensed = use(name, *matrices)
  monkeypatch.setattr(tall, "_LEAST_SAVING", np.inf)
  np.testing.assert_allclose(condensed, use(name, *matrices), rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", USES)
def test_an_embedding_is_never_whole_in_float64(name):
  matrices = np.random.default_rng(1).standard_normal((3, 100_000, 16), np.float32)
  tracemalloc.start()
  use(name, *matrices)
  _, peak = tracemalloc.get_traced_memory()
  tracemalloc.stop()
  # A tree's result is one copy, and the tensor's another. OrthoMerge also holds its residuals.
  assert peak < (8 if name == "orthomerge" else 3) * matrices[0].nbytes
