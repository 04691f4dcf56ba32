"""`launch_tpu.sh` drives the real trainer, as two processes on loopback."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

from rl_lm.main import main
from tests.commands.conftest import read_lines, small_config
from tests.helpers import relative_error
from tests.launch.conftest import ROOT, wait_for

OWN_CODE = """
import os, time

def reward(completions, **kwargs):
  return [float(sum(ord(c) % 3 == 0 for c in text)) for text in completions]

def hold(run, metrics):
  print("took step", run.step)
  while run.step == 3 and os.path.exists(os.environ.get("HOLD_WHILE", "")):
    time.sleep(0.1)
"""


@pytest.fixture
def no_detection(monkeypatch):
  """Checks that the variables which the workers get keep JAX from asking a metadata server."""

  def initialize(*given, cluster_detection_method, **options):
    assert (*given, cluster_detection_method) == ("127.0.0.1:1", 2, 1, "deactivate")
    raise SystemExit

  with monkeypatch.context() as patch, pytest.raises(SystemExit):
    patch.setattr("jax.distributed.initialize", initialize)
    patch.setenv("JAX_COORDINATOR_ADDRESS", "127.0.0.1:1")
    patch.setenv("JAX_NUM_PROCESSES", "2")
    patch.setenv("JAX_PROCESS_ID", "1")
    main(["--distributed", "--workdir=unused"])


def test_a_preempted_run_resumes_on_a_new_slice_and_matches_one_process(
  cloud, no_detection, tmp_path, monkeypatch
):
  shutil.copytree(ROOT / "rl_lm", cloud.checkout / "rl_lm", dirs_exist_ok=True)
  monkeypatch.chdir(cloud.checkout)
  config = small_config(Path())
  config.data.update(eval="", instruction='Say "$5", or don\'t.')
  config.reward.name = "own.py:reward"
  config.optimizer.learning_rate = 1e-3
  config.rl.update(steps=4, hooks=("own.py:hold",))
  config.rollout.max_staleness, config.checkpoint.every, config.mesh.data = 1, 2, 2
  cloud.write({"own.py": OWN_CODE, "mine.json": json.dumps(config.to_dict())})
  shared = ("JAX_", "XLA_", "PYTHONPATH", "OPENBLAS_")
  settings = {name: value for name, value in os.environ.items() if name.startswith(shared)}
  cloud.set(environment=settings | cloud.state["environment"])

  run, whole, hold = tmp_path / "shared disk", tmp_path / "whole", tmp_path / "hold"
  hold.touch()
  options = "--type=v5litepod-16", "--spot", f"--env=HOLD_WHILE={hold}"
  cloud("start", *options, "--", "--config=mine.json", f"--workdir={run}")
  statuses = [cloud.home(worker) / "rl_lm_launch/status" for worker in (0, 1)]
  wait_for(lambda: (run / "checkpoints/rl/2").exists() or any(s.read_text() for s in statuses))
  assert "w-0: running\nw-1: running" in cloud("status"), cloud("logs")
  cloud.preempt()
  assert not (run / "hf").exists()

  hold.unlink()
  cloud("resume", "--replace")
  assert re.findall(r"took step (\d)", cloud("logs")) == ["3", "4"]
  cloud("logs", "--worker=1")
  cloud("delete")

  assert main(["--config=mine.json", f"--workdir={whole}"]) == 0
  assert read_lines(run / "samples.jsonl") == read_lines(whole / "samples.jsonl")
  weights = (safetensors.numpy.load_file(x / "hf/model.safetensors") for x in (run, whole))
  assert relative_error(*weights) < 1e-5
