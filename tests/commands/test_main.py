"""The command line: its modes, and what it says to a mistake."""

import json
import os
import subprocess
import sys

import jax.numpy as jnp
import pytest
import safetensors.numpy

from rl_lm.main import main
from tests.commands.conftest import read_lines, write_rows

OWN_CODE = """
import numpy as np, optax
from rl_lm.objectives import group_advantage

def length(completions, answer, **kwargs):
  return [len(text) + gold for text, gold in zip(completions, answer)]

def note(run, metrics):
  return {"noted": 1.0}

signs = group_advantage(lambda rewards: np.sign(rewards - rewards.mean()))
sgd = lambda learning_rate: optax.sgd(learning_rate)
"""


@pytest.fixture
def flags(config, tmp_path):
  (tmp_path / "base.json").write_text(json.dumps(config.to_dict()))
  return [f"--config={tmp_path / 'base.json'}", f"--workdir={tmp_path / 'run'}"]


def test_the_modes_in_turn(flags, tmp_path, capsys):
  run, workdir, own = tmp_path / "run", flags[1], tmp_path / "own.py"
  own.write_text(OWN_CODE)
  names = {
    "reward.name": "length",
    "rl.hooks": "note",
    "advantage.name": "signs",
    "optimizer.name": "sgd",
  }
  assert main([*flags, *(f"--config.{key}={own}:{name}" for key, name in names.items())]) == 0
  assert [line["noted"] for line in read_lines(run / "metrics.jsonl")] == [1, 1, 1]
  trained = json.loads((run / "eval.json").read_text())

  assert main([workdir, "--mode=eval", f"--config={run / 'config.json'}"]) == 0
  assert json.loads((run / "eval.json").read_text()) == {"after": trained["after"]}
  assert json.loads((run / "evaluations/replaced-eval-1.json").read_text()) == trained

  def greedy_sample(*where):
    capsys.readouterr()
    assert main([*where, "--mode=sample", "--prompt=[b]é", "--config.eval.temperature=0"]) == 0
    return json.loads(capsys.readouterr().out)

  from_checkpoint = greedy_sample(workdir)
  assert from_checkpoint["prompt"] == "[b]é"
  assert greedy_sample(flags[0], f"--config.model.name={run / 'hf'}") == from_checkpoint

  for mode, named in (("eval", "is not a folder"), ("export", "that run's own model")):
    assert main([*flags, f"--mode={mode}", "--config.model.name=/no/such/folder"]) == 2
    assert named in capsys.readouterr().err
  assert main([workdir, "--mode=export", "--config.export.dtype=bfloat16"]) == 0
  weights = safetensors.numpy.load_file(run / "hf/model.safetensors")
  assert all(weight.dtype == jnp.bfloat16 for weight in weights.values())
  assert (run / "exports/rl-3-float32-1/model.safetensors").exists()
  (run / "report.html").unlink()
  assert main([workdir, "--mode=report"]) == 0
  assert "noted" in (run / "report.html").read_text()


@pytest.mark.parametrize(
  ("flag", "named"),
  [
    ("--config=grop", "Did you mean 'grpo'"),
    ("--config=grpo:small", "'tiny'"),
    ("--config.rl.step=3", "Did you mean 'rl.steps'"),
    ("--config.rl.steps=many", "config.rl.steps"),
    ("--config.rl.steps=-1", "rl.steps is -1"),
    ("--config.rollout.top_p=0.9", "biases the gradient"),
    ("--config.rollout.temperature=0", "rollout.temperature"),
    ("--config.rollout.max_new_tokens=5000", "context of 4096"),
    ("--config.rollout.max_prompt_tokens=2", "Every prompt"),
    ("--config.rl.minibatches=3", "whole groups"),
    ("--config.optimizer.name=iso_adam", "Did you mean 'iso_adamw'"),
    ("--config.optimizer.learning_rate=nan", "optimizer.learning_rate"),
    ("--config.trust_region.criterion=maximum", "trust_region.criterion"),
    ("--config.trust_region.max_threshold=0.1", "trust_region.criterion"),
    ("--config.objective.clip_low=-1", "clip_low"),
    ("--config.reward.name=missing.py:reward", "missing.py"),
    ("--config.model.dtype=float16", "float32 or bfloat16"),
    ("--config.model.name=tests", "no config.json"),
    ("--config.model.name=/no/such/folder", "/no/such/folder"),
    ("--config.data.train=absent.jsonl", "absent.jsonl"),
    ("--config.data.prompt_field=qestion", "qestion"),
    ("--config.eval.pass_at=4", "eval.samples"),
    ("--config.eval.every=2", "data.validation"),
    ("--config.mesh.tensor=16", "needs 16 devices"),
    ("--mode=dance", "dance"),
    ("--wrokdir=x", "Did you mean '--workdir'"),
    ("--rl.steps=3", "Did you mean '--config.rl.steps'"),
    ("--config.group_size=3", "Did you mean 'rollout.group_size'"),
    ("--config.rl=3", "It is a section"),
    ("--config.seed=99999999999999999999", "seed is"),
    ("--config.eval.correct_at=nan", "eval.correct_at"),
    ("--config.reward.timeout=-1", "reward.timeout"),
    ("--config.rl.hooks=functools:partial", "created with its section's options alone"),
    ("--prompt=Hello", "--mode=sample"),
    ("--checkpoint=best", "--mode=eval, sample or export"),
    ("rl.steps=3", "not a flag"),
  ],
)
def test_a_mistake_is_named_and_writes_nothing(flags, flag, named, tmp_path, capsys):
  assert main([*flags, flag]) == 2
  assert named in capsys.readouterr().err
  assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
  ("name", "text", "named"),
  [
    ("c.json", '{"optimiser": {"name": "muon"}}', "Did you mean 'optimizer.name'"),
    ("c.json", '{"steps": 5}', "'rl.steps'"),
    ("c.json", '{"rl": {"step": 5}}', "Did you mean 'rl.steps'"),
    ("c.json", '{"rl": {"steps": true}}', "rl.steps is True"),
    ("c.json", '{"rl": {"steps": 2.5}}', "steps"),
    ("c.json", '{"data": {"train": null}}', "data.train is None"),
    ("c.json", '{"rollout": {"stop_strings": "END"}}', "must be a list"),
    ("c.json", "[1]", "Cannot load the config"),
    ("c.py", "def get_config(): pass", "returned NoneType"),
    ("c.py", "raise SystemExit(0)", "SystemExit"),
  ],
)
def test_a_mistake_in_a_config_file_is_named(name, text, named, tmp_path, capsys):
  (tmp_path / name).write_text(text)
  assert main([f"--config={tmp_path / name}", f"--workdir={tmp_path / 'run'}"]) == 2
  assert named in capsys.readouterr().err


def test_a_bad_row_is_reported_before_the_model_is_looked_for(flags, tmp_path, capsys):
  path = write_rows(tmp_path / "bad.jsonl", [{"question": "a"}, {"q": "b"}])
  assert main([*flags, f"--config.data.train={path}", "--config.model.name=/no/such/folder"]) == 2
  assert "bad.jsonl:2" in capsys.readouterr().err


def test_validation_may_not_be_the_test_set(flags, config, capsys):
  assert (
    main([*flags, f"--config.data.validation={config.data.eval}", "--config.eval.every=1"]) == 2
  )
  assert "is in data.eval" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["hf", "samples.jsonl", "eval.json", "config.json"])
def test_the_users_files_are_not_overwritten(flags, tmp_path, capsys, name):
  (tmp_path / "run").mkdir()
  (tmp_path / "run" / name).write_text("mine")
  assert main(flags) == 2
  assert "would overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["eval", "sample", "export"])
def test_a_workdir_with_no_model_is_refused(mode, tmp_path, capsys):
  assert main([f"--workdir={tmp_path / 'typo'}", f"--mode={mode}"]) == 2
  assert "has no checkpoint" in capsys.readouterr().err


def test_gold_answers_that_the_checker_cannot_read_are_reported_first(flags, capsys):
  assert (
    main(
      [
        *flags,
        "--config.reward.name=math",
        "--config.data.train=task:knights_knaves",
        "--config.data.task.train_examples=3",
        "--config.model.name=/no/such/folder",
      ]
    )
    == 2
  )
  assert "task:knights_knaves/train:1" in capsys.readouterr().err


def test_the_process_exits_with_status_2_and_no_traceback():
  command = [sys.executable, "-m", "rl_lm.main", "--workdir=unused", "--config.sed=1"]
  environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
  done = subprocess.run(command, capture_output=True, text=True, env=environment)
  imports, _, message = done.stderr.partition("error: ")
  assert (done.returncode, message) == (2, "The config has no key sed. Did you mean 'seed'?\n")
  assert "rl_lm.config" in imports and "jax" not in imports and "Traceback" not in imports


def test_heavy_libraries_are_imported_only_when_needed():
  code = (
    "import sys, rl_lm; rl_lm.optim, rl_lm.objectives, rl_lm.merging; print(*sys.modules);"
    "import rl_lm.commands.modes; print(*sys.modules)"
  )
  lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
  pure, whole = (set(line.split()) for line in lines)
  assert "optax" in pure and not {"flax", "transformers"} & pure
  assert "flax" in whole and not {"orbax.checkpoint", "tensorboardX"} & whole
