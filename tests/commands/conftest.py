import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from rl_lm.config import load_config
from rl_lm.main import main


def varied(completions, **kwargs):
  """A reward with spread even for a random model."""
  return [float(sum(ord(c) % 3 == 0 for c in text)) for text in completions]


def write_rows(path, rows):
  path.write_text("".join(json.dumps(row) + "\n" for row in rows))
  return str(path)


def read_lines(path, timings=False):
  lines = [json.loads(line) for line in path.read_text().splitlines()]
  return [{k: v for k, v in line.items() if timings or "seconds" not in k} for line in lines]


def assert_trained(workdir):
  """Every step had a gradient, and the export is sound."""
  assert all(line["grad_norm"] > 0 for line in read_lines(workdir / "metrics.jsonl"))
  weights = safetensors.numpy.load_file(workdir / "hf/model.safetensors")
  assert all(w.dtype == np.float32 and np.isfinite(w).all() for w in weights.values())


def small_config(folder):
  """A few quick steps of a random model on six prompts."""
  config = load_config("grpo")
  config.model.name = "scratch"
  config.model.scratch.update(layers=1, width=16, heads=2)
  rows = [{"question": f"{n}+{n}=", "answer": 2 * n} for n in range(9)]
  config.data.train = write_rows(folder / "train.jsonl", rows[:6])
  config.data.eval = write_rows(folder / "test.jsonl", rows[6:])
  config.reward.name = "tests.commands.conftest:varied"
  config.rollout.update(prompts_per_step=2, group_size=4, max_new_tokens=8, temperature=0.7)
  config.optimizer.learning_rate = 1e-2
  config.rl.steps = 3
  config.mesh.data = 1
  return config


@pytest.fixture
def config(tmp_path):
  return small_config(tmp_path)


def command(*flags, **keys):
  """The command line for the workdir `run` of a `project`. `rl__steps=5` sets rl.steps."""
  keys = [f"--config.{key.replace('__', '.')}={value}" for key, value in keys.items()]
  return ["--config=base.json", "--workdir=run", *flags, *keys]


def snapshot(folder):
  return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def saved(stage="rl"):
  return sorted(path.name for path in Path("run/checkpoints", stage).glob("*"))


class Script:
  """Lets a test script the reward and the hook that `base.json` names."""

  reward = hook = None


def scripted_reward(completions, trainer_state, **kwargs):
  result = Script.reward and Script.reward(trainer_state.global_step + 1, completions, **kwargs)
  return varied(completions) if result is None else result


def scripted_hook(run, metrics):
  return Script.hook and Script.hook(run)


@pytest.fixture(scope="session")
def finished_project(tmp_path_factory):
  folder = tmp_path_factory.mktemp("project")
  with pytest.MonkeyPatch.context() as patch:
    patch.chdir(folder)
    config = small_config(Path())
    config.reward.name = "tests.commands.conftest:scripted_reward"
    config.rl.update(steps=4, hooks=("tests.commands.conftest:scripted_hook",))
    config.checkpoint.every = 2
    Path("base.json").write_text(json.dumps(config.to_dict()))
    assert main(command("--workdir=whole")) == 0
  return folder


@pytest.fixture
def project(finished_project, tmp_path, monkeypatch):
  """Moves to a folder with data, `base.json`, and in `whole` an unbroken run of its four steps."""
  monkeypatch.chdir(shutil.copytree(finished_project, tmp_path / "project"))
  yield Script
  Script.reward = Script.hook = None


@pytest.fixture
def finished(project):
  """The same, with that run also in `run`."""
  shutil.copytree("whole", "run")
  return project
