"""Every version must open the frozen workdirs of every earlier format."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy

import rl_lm
from rl_lm.checkpoints.store import FORMAT_VERSION
from rl_lm.main import main
from tests.commands.conftest import read_lines

FROZEN = Path(__file__).parents[1] / "workdirs"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def frozen(request, tmp_path, monkeypatch):
  original = FROZEN / f"format_{request.param}"
  monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))
  return original / "run"


def exported(workdir):
  return safetensors.numpy.load_file(Path(workdir, "hf/model.safetensors"))


def test_it_exports_and_evaluates(frozen):
  shutil.rmtree("run/hf")
  assert main(["--workdir=run", "--mode=export"]) == 0
  jax.tree.map(np.testing.assert_array_equal, exported("run"), exported(frozen))
  assert main(["--workdir=run", "--mode=eval", "--config=run/config.json"]) == 0
  results = json.loads(Path("run/eval.json").read_text())
  assert (results["after"]["samples"], results["after"]["invalid"]) == (8, 0)
  assert main(["--workdir=run", "--mode=report"]) == 0


def test_it_resumes_with_all_its_state(frozen, caplog):
  config, updates = rl_lm.load_config("config.json"), []
  config.rl.steps = 3

  def count_updates(run, metrics):
    found = optax.tree.get_all_with_path(run.optimizer_states["policy"], "count")
    updates.extend(int(count) for _, count in found)

  results = rl_lm.train(config, "run", hooks=[count_updates])
  assert "damaged" not in caplog.text and set(updates) == {3}
  *old, new = read_lines(Path("run/metrics.jsonl"))
  assert old == read_lines(frozen / "metrics.jsonl")
  assert (new["calls"], new["kl_coefficient"]) == (3, 0.08)
  assert new["spectrum_drift"] < 1e-5 and new["kl"] > 0
  assert results["before"] == json.loads((frozen / "eval.json").read_text())["before"]


def test_with_its_only_rl_checkpoint_damaged_it_goes_on_from_the_warm_start(frozen, caplog):
  Path("run/checkpoints/rl/2/record.json").write_text("")
  assert main(["--config=config.json", "--workdir=run"]) == 0
  assert "Falling back to supervised/12" in caplog.text
  assert [line["calls"] for line in read_lines(Path("run/metrics.jsonl"))] == [1, 2]
  warm_logs = (folder / "supervised/metrics.jsonl" for folder in (Path("run"), frozen))
  assert len({path.read_bytes() for path in warm_logs}) == 1
