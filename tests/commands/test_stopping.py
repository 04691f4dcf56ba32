"""Kills, signals and full disks. Whatever stops a run, the same command ends as an unbroken one."""

import contextlib
import errno
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import rl_lm
from benchmarks import kills
from rl_lm.checkpoints import arrays, export
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.main import main
from rl_lm.training.best import Best
from tests.commands.conftest import command, read_lines, saved


def differences():
  """A stop adds a checkpoint, which may push out another."""
  found = kills.differences(Path("run"), Path("whole"))
  return [name for name in found if not name.startswith("checkpoints/rl/")]


@pytest.fixture
def processes(monkeypatch):
  """Gives new processes this one's device layout, and so its compiled programs."""
  monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "8")


def test_sigkill_in_the_warm_start_in_a_save_and_before_the_export(
  tmp_path, processes, monkeypatch
):
  config, whole, run = kills.write_inputs(tmp_path), tmp_path / "whole", tmp_path / "run"
  assert main([f"--config={config}", f"--workdir={whole}"]) == 0
  with monkeypatch.context() as patch:  # First a SIGTERM, just as a warm start's step is logged.
    patch.setattr(Best, "offer", lambda *args: signal.raise_signal(signal.SIGTERM))
    assert main([f"--config={config}", f"--workdir={run}"]) == 143
  assert Workdir(run).store.steps("supervised") == [1]
  for aim in ("late warm start", "RL's save", "export"):
    # On a busy machine a kill may land later than this, but never before.
    killed = kills.run(config, run, lambda aim=aim: kills.AIMS[aim](run))
    assert killed or aim != "late warm start"
  assert main([f"--config={config}", f"--workdir={run}"]) == 0
  assert kills.differences(run, whole) == []


def test_sigkill_between_a_checkpoints_arrays_and_its_record(project, processes):
  code = (
    "import os, runpy; from rl_lm.checkpoints import arrays; save = arrays.save;"
    "arrays.save = lambda f, x: (save(f, x), '4.p' in f.parent.name and os.kill(os.getpid(), 9));"
    "runpy.run_module('rl_lm.main', run_name='__main__')"
  )
  assert subprocess.run([sys.executable, "-c", code, *command()]).returncode == -signal.SIGKILL
  assert saved() == ["2", "4.partial"]
  assert main(command()) == 0
  assert kills.differences(Path("run"), Path("whole")) == []


def test_a_closed_terminal_saves(project):
  project.hook = lambda run: signal.raise_signal(signal.SIGHUP)
  before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup.
  try:
    assert main(command()) == 129 and saved() == ["1"]
  finally:
    signal.signal(signal.SIGHUP, before)


def in_child_process(completions, trainer_state, **kwargs):
  """In step 4, waits for a child that waits for ever, and scores its death as a wrong answer."""
  if trainer_state.global_step == 3:
    with contextlib.suppress(BaseException):
      subprocess.run(["sh", "-c", "echo waiting; exec sleep 9999"])
    return [0.0] * len(completions)
  return kills.varied(completions)


def test_ctrl_c_saves_the_finished_steps_and_a_second_process_is_refused(
  project, processes, capsys
):
  code = (
    "import runpy; from tests.commands import conftest, test_stopping;"
    "conftest.scripted_reward = test_stopping.in_child_process;"
    "runpy.run_module('rl_lm.main', run_name='__main__')"
  )
  with subprocess.Popen(
    [sys.executable, "-c", code, *command()],
    stdout=subprocess.PIPE,
    stderr=subprocess.PIPE,
    text=True,
    start_new_session=True,
  ) as process:
    try:
      assert process.stdout.readline() == "waiting\n"
      for mode in ("train", "eval", "export"):
        assert main(command(f"--mode={mode}")) == 2
        assert f"in use by process {process.pid}" in capsys.readouterr().err
    finally:
      os.killpg(process.pid, signal.SIGINT)  # As a terminal does, to the children too.
    log = process.communicate()[1]
  assert process.returncode == 130 and "Traceback" not in log and "Saved step 3" in log
  assert saved() == ["2", "3"]
  assert main(command()) == 0
  assert differences() == []


def test_sigterm_in_a_hook_and_in_the_last_evaluation(project):
  def stop_at(step, wanted):
    if step == wanted:
      signal.raise_signal(signal.SIGTERM)

  project.hook = lambda run: stop_at(run.step, 1)
  assert main(command()) == 143
  assert saved() == ["1"] and len(read_lines(Path("run/metrics.jsonl"))) == 1
  project.reward = lambda step, *args, **kwargs: stop_at(step, 5)
  assert main(command()) == 143
  assert Path("run/hf").exists() and not Path("run/eval.json").exists()
  project.reward = None
  assert main(command()) == 0
  assert differences() == []


def test_a_hook_may_leave_without_a_save(project):
  def leave(run, metrics):
    raise SystemExit

  with pytest.raises(SystemExit):
    rl_lm.train("base.json", "run", hooks=[leave])
  assert saved() == [] and not Path("run/.lock").exists()


def test_a_full_disk_in_a_save_leaves_the_last_checkpoint(project, monkeypatch, capfd):
  save, limits = arrays.save, resource.getrlimit(resource.RLIMIT_FSIZE)

  def save_with_little_room(folder, trees):
    full = folder.parent.name == "4.partial"  # The last, after which no step would notice.
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]) if full else limits)
    try:
      save(folder, trees)
    finally:
      resource.setrlimit(resource.RLIMIT_FSIZE, limits)

  with monkeypatch.context() as patch:
    patch.setattr(arrays, "save", save_with_little_room)
    assert main(command(checkpoint__keep=1)) == 1
  error = capfd.readouterr().err
  assert "Cannot write" in error and "checkpoints/rl/4" in error and "File too large" in error
  assert saved() == ["2"] and not Path("run/hf").exists()
  assert main(command()) == 0
  assert differences() == []


def test_a_failed_write_of_a_checkpoint_log_or_export_ends_the_run(project, monkeypatch, capsys):
  def full(*args, **keywords):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

  def fails_at(name):
    assert main(command()) == 1
    assert f"{name}: No space left on device" in capsys.readouterr().err

  with monkeypatch.context() as patch:
    patch.setattr(arrays, "save", full)
    fails_at("checkpoints/rl/2")
  assert saved() == [] and len(read_lines(Path("run/metrics.jsonl"))) == 2

  samples = Path("run/samples.jsonl")

  def fill_the_disk(run):
    if run.step == 3:
      samples.rename("kept")
      samples.symlink_to("/dev/full")

  project.hook = fill_the_disk
  fails_at("samples.jsonl")
  project.hook = None
  Path("kept").replace(samples)
  with monkeypatch.context() as patch:
    patch.setattr(export, "save_weights", full)
    fails_at("hf")
  assert not list(Path("run").glob("hf*"))
  assert main(command()) == 0
  assert differences() == []


def test_a_save_overlaps_the_next_sampling_but_not_the_next_update(project, monkeypatch):
  save, sampling = arrays.save, threading.Event()

  def slow_save(folder, trees):
    assert sampling.wait(600)
    save(folder, trees)

  project.reward = lambda step, *args, **kwargs: sampling.set() if step == 3 else None
  seen = {}
  project.hook = lambda run: seen.update({run.step: saved()})
  monkeypatch.setattr(arrays, "save", slow_save)
  assert main(command()) == 0
  assert seen[3] == ["2"] and differences() == []
