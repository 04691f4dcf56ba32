import json
import shutil
import threading
from pathlib import Path

import pytest

import rl_lm
from rl_lm.command_line import parse
from rl_lm.commands import resolve
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.main import main
from tests.commands.conftest import read_lines, small_config, snapshot, write_rows


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
  """Two rates by two seeds, after a warm start."""
  folder = tmp_path_factory.mktemp("sweep")
  config = small_config(folder)
  config.supervised.update(steps=2, batch_size=2)
  config.supervised.optimizer.learning_rate = 1e-2
  config.rl.steps = 2
  (folder / "base.json").write_text(json.dumps(config.to_dict()))
  flags = ["--mode=sweep", f"--config={folder}/base.json", f"--workdir={folder}/study"]
  flags += ["--vary=optimizer.learning_rate=0,1e-2", "--seeds=3,4"]
  assert main(flags) == 0
  return folder / "study", config, flags


FAST, STILL = "optimizer.learning_rate=0.01", "optimizer.learning_rate=0"


def test_a_trial_on_a_shared_warm_start_equals_a_run_of_its_own(swept, tmp_path):
  study, config, _ = swept
  rl_lm.train(changed(config, {"seed": 4}), tmp_path)
  trial, weights = study / FAST / "seed_4", "hf/model.safetensors"
  assert (trial / weights).read_bytes() == (tmp_path / weights).read_bytes()
  assert (trial / weights).read_bytes() != (study / FAST / "seed_3" / weights).read_bytes()
  assert (trial / weights).read_bytes() != (study / STILL / "seed_4" / weights).read_bytes()
  assert read_lines(trial / "metrics.jsonl") == read_lines(tmp_path / "metrics.jsonl")
  log = "supervised/metrics.jsonl"  # Equal timings show that the stage ran only once.
  assert (trial / log).read_text() == (study / STILL / "seed_4" / log).read_text()


def test_the_command_again_trains_nothing_and_prints_the_table(swept, capsys):
  study, _, flags = swept
  before = snapshot(study / FAST)
  assert main(flags) == 0
  printed = capsys.readouterr()
  assert "Trial" not in printed.err and snapshot(study / FAST) == before
  assert (study / "study.md").read_text() in printed.out
  saved = json.loads((study / "study.json").read_text())
  trial = study / saved["runs"][FAST]["3"]
  figures = saved["figures"][FAST]["3"]
  assert figures["train_reward"] == read_lines(trial / "metrics.jsonl")[-1]["reward"]
  assert figures["reward"] == json.loads((trial / "eval.json").read_text())["after"]["reward"]
  tokens = [line["completion_tokens"] for line in read_lines(trial / "metrics.jsonl")]
  assert figures["completion_tokens"] == sum(tokens) and "has the highest reward" in printed.out
  assert figures["score"] == json.loads((trial / "eval.json").read_text())["after"]["score"]
  assert (study / "study.png").read_bytes().startswith(b"\x89PNG")


def test_a_finished_trial_is_not_passed_off_as_another(swept, tmp_path):
  study, config, _ = swept
  shutil.copytree(study, tmp_path / "study")
  with pytest.raises(UserError, match=r"seed 3.*learning_rate was 0\.01 and is now 0\.5"):
    rl_lm.sweep(config, tmp_path / "study", {FAST: {"optimizer.learning_rate": 0.5}}, [3])
  data = Path(config.data.train)
  shutil.copy2(data, tmp_path / "kept")
  try:
    write_rows(data, [{"question": "1+1=", "answer": 2}])
    with pytest.raises(UserError, match=r"data\.train was"):
      rl_lm.sweep(config, tmp_path / "study", {FAST: {}}, [3])
  finally:
    shutil.copy2(tmp_path / "kept", data)


class Counter:
  def __init__(self, stop_at=None):
    self.count, self.seen, self.stop_at = 0, [], stop_at

  def __call__(self, run, metrics):
    self.count += 1
    self.seen.append(self.count)
    if self.count == self.stop_at:
      raise KeyboardInterrupt

  def get_state(self):
    return self.count

  def set_state(self, state):
    self.count = state


def test_trials_share_no_state_and_no_changed_model(swept, tmp_path):
  study, config, _ = swept
  shutil.copytree(study / FAST / "seed_3/hf", tmp_path / "base")
  config = changed(config, {"model.name": str(tmp_path / "base"), "supervised.steps": 0})
  hook = Counter()
  rl_lm.sweep(config, tmp_path / "study", {"a": {}}, [0, 1], hooks=[hook])
  assert hook.seen == [1, 2, 1, 2]

  with pytest.raises(UserError, match="the argument reward"):
    rl_lm.sweep(config, tmp_path / "study", {"a": {}}, [0], hooks=[Counter()], reward="binary")
  longer = {"rl.steps": 8, "checkpoint.every": 1}
  with pytest.raises(KeyboardInterrupt):
    rl_lm.sweep(config, tmp_path / "study", {"a": longer}, [1], hooks=[Counter(4)])
  with pytest.raises(UserError, match=r"rl\.steps is 2, but .* has reached"):
    rl_lm.sweep(config, tmp_path / "study", {"a": {}}, [1], hooks=[Counter()])

  shutil.copyfile(study / FAST / "seed_4/hf/model.safetensors", tmp_path / "base/model.safetensors")
  with pytest.raises(UserError, match=r"files of model\.name have changed"):
    rl_lm.sweep(config, tmp_path / "study", {"a": {}}, [0], hooks=[Counter()])


def test_equal_settings_give_one_optimizer_and_objective_to_trace():
  def built(changes):
    config = changed(rl_lm.load_config("quickstart"), changes)
    return resolve.optimizer_of("optimizer", config.optimizer, 9), resolve.objective_of(config)

  other = built({"optimizer.learning_rate": 0.5, "trust_region.max_threshold": 0.5})
  for first, again, different in zip(built({}), built({"seed": 1}), other, strict=True):
    assert first is again and first is not different


def test_an_interrupted_sweep_goes_on_from_the_unfinished_trial(tmp_path):
  calls = []

  def arm(folder, seed):
    calls.append(seed)
    if len(calls) == 2:
      raise KeyboardInterrupt
    return {"x": 2 * seed, "y": float("nan") if seed else 1}

  with pytest.raises(KeyboardInterrupt):
    rl_lm.sweep("grpo", tmp_path, {"a": arm})
  study = rl_lm.sweep("grpo", tmp_path, {"a": arm})
  assert calls == [0, 1, 1, 2]
  assert (study.mean("a", "x"), study.spread("a", "x")) == (2, 2)
  assert "| 2.000 ± 2.000 | 1.000 (1 of 3 seeds) |" in study.table()


def test_two_callers_share_the_trials_and_both_get_all(tmp_path):
  both_working, calls, studies = threading.Barrier(2, timeout=30), [], []

  def arm(folder, seed):
    calls.append(seed)
    both_working.wait()
    return {"x": seed}

  def call():
    studies.append(rl_lm.sweep("grpo", tmp_path, {"a": arm}, [0, 1]))

  other = threading.Thread(target=call)
  other.start()
  call()
  other.join()
  assert sorted(calls) == [0, 1]
  assert [study.values("a", "x") for study in studies] == [[0, 1], [0, 1]]


def test_names_stay_text_and_inside_the_folder(tmp_path):
  names = ["../up", "a/b", "a_b", "study.json", "", "<b>|$\\frac$\n"]
  arms = {name: lambda folder, seed: {"$_$": 1} for name in names}
  study = rl_lm.sweep("grpo", tmp_path / "study", arms, [0])
  parents = {study.folders[name][0].parent.resolve() for name in names}
  assert len(parents) == len(names) and {p.parent for p in parents} == {tmp_path / "study"}
  assert study.table().splitlines()[-1].startswith(r"| \<b\>\|\$\\frac\$  |")


@pytest.mark.parametrize(
  "arms, seeds, message",
  [
    ({}, [0], "needs named arms"),
    ({"a": {}}, [0, 0], "different whole numbers"),
    ({"a": {}, "b": {"rl.step": 1}}, [0], r"arm 'b'.*Did you mean 'rl.steps'"),
    ({"a": {}, "b": {"rl.steps": "many"}}, [0], r"arm 'b'.*rl.steps is 'many'"),
    ({"a": {}, "b": {"optimizer.name": "iso_adam"}}, [0], r"arm 'b'.*iso_adamw"),
    ({"a": {"seed": 1}}, [0], "--seeds"),
    ({"a": "grpo"}, [0], "not a dict of config keys"),
  ],
)
def test_a_mistake_in_any_arm_stops_the_sweep_before_it_starts(tmp_path, arms, seeds, message):
  with pytest.raises(UserError, match=message):
    rl_lm.sweep("grpo", tmp_path / "study", arms, seeds)
  assert not (tmp_path / "study").exists()


def test_figures_must_be_numbers_and_a_users_file_is_kept(tmp_path):
  with pytest.raises(UserError, match="dict of numbers"):
    rl_lm.sweep("grpo", tmp_path, {"a": lambda folder, seed: {"x": "high"}})
  (tmp_path / "study.md").write_text("My notes")
  with pytest.raises(UserError, match=r"would overwrite .*study\.md"):
    rl_lm.sweep("grpo", tmp_path, {"a": lambda folder, seed: {}})


def test_vary_makes_every_combination_over_named_configs():
  flags = ["--mode=sweep", "--workdir=w", "--config.rl.steps=7", "--vary=config=grpo,quickstart"]
  flags += ["--vary=data.task.levels=(1,2),(3,)", '--vary=data.instruction="a, b",']
  flags += ["--vary=data.chat=false"]
  arms = parse(flags, "").arguments["arms"].values()
  assert [(a.optimizer.name, a.data.task.levels, a.data.instruction) for a in arms] == [
    (name, levels, text)
    for name in ("adamw", "iso_adamw")
    for levels in ((1, 2), (3,))
    for text in ("a, b", "")
  ]
  assert {(arm.rl.steps, arm.data.chat) for arm in arms} == {(7, False)}


@pytest.mark.parametrize(
  "flags, message",
  [
    ("--mode=sweep --vary=rl.steps", "must be KEY=A,B"),
    ("--mode=sweep --vary=rl.steps=", "no values"),
    ("--mode=sweep --vary=rl.steps=1,1", "twice"),
    ("--mode=sweep --vary=rl.steps=1,x", "rl.steps is 'x'"),
    ("--mode=sweep --vary=steps=1,2", "Did you mean"),
    ("--mode=sweep --seeds=a", "takes numbers"),
    ("--mode=sweep --config.seed=1", "--seeds"),
    ("--vary=rl.steps=1,2", "is for --mode=sweep, but the mode is train"),
    ("--mode=merge --base=a", "needs --experts"),
    ("--mode=merge --base=a --experts=b --option=base=c", "not an --option"),
  ],
)
def test_mistaken_flags(flags, message):
  with pytest.raises(UserError, match=message):
    parse(["--workdir=w", *flags.split()], "")
