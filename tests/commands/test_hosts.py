"""Two real processes on loopback, each with simulated devices, against one process."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from string import ascii_letters

import numpy as np
import pytest
from safetensors.numpy import load_file

from rl_lm import hosts
from rl_lm.main import main
from tests.commands.conftest import read_lines, saved, small_config, varied
from tests.helpers import relative_error

APART = "--config.mesh.sampler.devices=2"


def noting_reward(completions, **kwargs):
  with open(f"scored_by_{hosts.index()}_of_{hosts.count()}", "a") as file:
    file.write(".")
  return varied(completions)


def noting_environment(example, turns):
  Path(f"answered_by_{hosts.index()}_of_{hosts.count()}").touch()
  return "?" if len(turns) == 1 else None


noting_environment.concurrent = True  # So rows wait for replies, which one host alone makes.


def fault(run, metrics):
  """Does what the variable FAULT says, such as `host 1, step 3: SIGKILL`."""
  place, _, what = os.environ.get("FAULT", "").partition(": ")
  if place == f"host {hosts.index()}, step {run.step}":
    os.kill(os.getpid(), getattr(signal, what))


@pytest.fixture
def flags(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  config = small_config(Path())
  config.reward.name = f"{__name__}:noting_reward"
  config.rl.update(steps=5, hooks=(f"{__name__}:fault",))
  config.rollout.update(
    environment=f"{__name__}:noting_environment", stop_strings=tuple(ascii_letters)
  )
  config.optimizer.learning_rate = 1e-3
  config.checkpoint.every = 2
  config.mesh.update(data=1, fsdp=2, tensor=2)
  Path("base.json").write_text(json.dumps(config.to_dict()))
  return ["--config=base.json", "--workdir=run"]


def on_two_hosts(flags, fault="", devices=2):
  """Returns both exit statuses, and both outputs."""
  with socket.create_server(("127.0.0.1", 0)) as free:
    address = f"127.0.0.1:{free.getsockname()[1]}"
  variables = {"JAX_NUM_CPU_DEVICES": str(devices), "FAULT": fault}
  line = [sys.executable, "-m", "rl_lm.main", f"--coordinator_address={address}", *flags]
  with contextlib.ExitStack() as stack:
    processes = []
    for host in range(2):
      processes.append(
        subprocess.Popen(
          [*line, "--num_processes=2", f"--process_id={host}"],
          env=os.environ | variables,
          stdout=stack.enter_context(open(f"log_{host}", "w")),
          stderr=subprocess.STDOUT,
        )
      )
      stack.callback(processes[-1].kill)
    statuses = [process.wait(timeout=300) for process in processes]
  return statuses, [Path(f"log_{host}").read_text() for host in range(2)]


@pytest.mark.parametrize(
  ("keys", "devices", "stop"),
  [
    ([], 2, "host 0, step 3: SIGKILL"),
    (["--config.rollout.max_staleness=1", APART], 3, "host 1, step 3: SIGTERM"),
  ],
  ids=["killed at staleness 0", "preempted at staleness 1"],
)
def test_two_hosts_stop_and_resume_and_match_one(flags, keys, devices, stop):
  flags += keys
  statuses, logs = on_two_hosts(flags, stop, devices)
  if "SIGKILL" in stop:
    assert statuses[0] == -signal.SIGKILL and statuses[1] != 0 and saved() == ["2"], logs
  else:
    assert statuses == [143, 143] and saved() == ["2", "3"], logs
  statuses, logs = on_two_hosts(flags, devices=devices)
  assert statuses == [0, 0], logs
  assert ["The model is in" in log for log in logs] == [True, False]
  shares = [len(Path(f"scored_by_{host}_of_2").read_text()) for host in range(2)]
  assert 0.4 < shares[0] / sum(shares) < 0.7
  assert [path.name for path in Path().glob("answered_by_*")] == ["answered_by_0_of_2"]

  assert main([*flags, "--workdir=one"]) == 0
  assert read_lines(Path("run/samples.jsonl")) == read_lines(Path("one/samples.jsonl"))
  assert Path("run/eval.json").read_text() == Path("one/eval.json").read_text()
  two, one = (
    [x["grad_norm"] for x in read_lines(Path(w, "metrics.jsonl"))] for w in ("run", "one")
  )
  np.testing.assert_allclose(two, one, rtol=1e-4)
  assert relative_error(*(load_file(f"{w}/hf/model.safetensors") for w in ("run", "one"))) < 1e-5


def failing_on_host_1(collect):
  def collect_or_fail(examples, run):
    if hosts.index() == 1:
      raise MemoryError("out of luck")
    return collect(examples, run)

  return collect_or_fail


def test_an_error_in_one_hosts_worker_ends_both(flags):
  flags += ["--config.data.eval=", "--config.rollout.max_staleness=1", APART]
  flags += [f"--config.rollout.collector={__name__}:failing_on_host_1"]
  statuses, logs = on_two_hosts(flags, devices=3)
  assert statuses == [1, 1], logs
  assert "Host 1 failed" in logs[0] and all("out of luck" in log for log in logs)


def test_hosts_whose_batches_differ_stop(flags, monkeypatch, capsys):
  def check_with_another(what, value, check=hosts.check_same):
    with monkeypatch.context() as patch:
      patch.setattr(hosts, "count", lambda: 2)
      patch.setattr(hosts, "gather", lambda own: [own, earlier.setdefault(type(own), own)])
      check(what, value if "batch" in what else int)

  earlier = {}  # The other host is stuck on the first batch.
  monkeypatch.setattr(hosts, "check_same", check_with_another)
  assert main([*flags, "--config.data.eval="]) == 2
  assert "Hosts 0 and 1 differ in the batch of step 2" in capsys.readouterr().err


@pytest.mark.parametrize(
  ("given", "message"),
  [
    (["--coordinator_address=127.0.0.1:1"], "together, or --distributed"),
    (["--coordinator_address=127.0.0.1", "--num_processes=2", "--process_id=0"], "HOST:PORT"),
    (["--coordinator_address=127.0.0.1:1", "--num_processes=2", "--process_id=2"], "from 0 to 1"),
  ],
)
def test_mistakes_in_the_hosts_flags(flags, capsys, given, message):
  assert main([*flags, *given]) == 2
  assert message in capsys.readouterr().err


def test_distributed_leaves_what_is_not_given_to_jax(flags, monkeypatch, capsys):
  def find_no_cluster(*given, **options):
    assert given == (None, None, None) and options["cluster_detection_method"] is None
    raise ValueError("coordinator_address should be defined.")

  monkeypatch.setattr("jax.distributed.initialize", find_no_cluster)
  assert main([*flags, "--distributed"]) == 2
  assert "Outside a TPU slice or Slurm" in capsys.readouterr().err
