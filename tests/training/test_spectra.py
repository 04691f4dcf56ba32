import json
import types

import numpy as np
import pytest

from rl_lm.training.evaluator import forget_evaluations
from rl_lm.training.spectra import MeasureSpectrum, save_spectra
from tests.helpers import EXPERTS, random_params, tiny_decoder


def run_of(step=0, **options):
  params = random_params(tiny_decoder(num_hidden_layers=3, **options))
  return types.SimpleNamespace(step=step, params={"policy": params}), params["layers"]


def saved(run, folder):
  save_spectra(run, folder)
  return json.loads((folder / "spectra-0.json").read_text())


def singular_values(matrix):
  return pytest.approx(np.linalg.svdvals(np.float64(matrix)), abs=1e-6)


def test_an_adapter_counts_as_part_of_its_matrix(tmp_path):
  run, layers = run_of(lora_rank=2)
  found = saved(run, tmp_path)
  assert len(found) == 4
  for layer, name in enumerate(("q_proj", "down_proj", "o_proj")):
    own = layers[name]
    merged = own["kernel"] + 2 * own["lora_a"] @ own["lora_b"]
    assert found[f"layer {layer} {name}"] == singular_values(merged[layer])


def test_experts_and_broken_weights(tmp_path):
  run, layers = run_of(**EXPERTS)
  layers["q_proj"]["kernel"][0, 0, 0] = np.nan
  found = saved(run, tmp_path)
  expert = layers["experts"]["down_proj"]["kernel"][1, 0]
  assert found["layer 1 expert 0 down_proj"] == singular_values(expert)
  assert found["layer 0 q_proj"] == []


def test_a_resume_forgets_the_spectra_of_later_steps(tmp_path):
  (run, _), hook = run_of(), MeasureSpectrum(tmp_path, every=2, last_step=5)
  for run.step in range(1, 6):
    hook(run, {})
  assert {path.stem for path in tmp_path.iterdir()} == {"spectra-2", "spectra-4", "spectra-5"}
  forget_evaluations(tmp_path, after=2)
  assert [path.stem for path in tmp_path.iterdir()] == ["spectra-2"]
