"""Two real processes on loopback share a workdir. To be cheap, one pair does everything."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import jax.numpy as jnp
import pytest
import safetensors.numpy

from benchmarks import bucket_kills
from rl_lm.checkpoints.export import fingerprint
from rl_lm.checkpoints.workdir import Workdir
from tests.commands.conftest import read_lines, snapshot
from tests.commands.gcs import empty_bucket


def run_both():
  with socket.socket() as free:
    free.bind(("127.0.0.1", 0))
    port = str(free.getsockname()[1])
  environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
  script = [sys.executable, "-m", "tests.commands.shared_workdir_host"]
  processes = [subprocess.Popen([*script, host, port], env=environment) for host in "01"]
  pool = ThreadPoolExecutor()
  try:
    for ended in as_completed([pool.submit(process.wait) for process in processes], timeout=900):
      assert ended.result() == 0
  finally:
    for process in processes:
      process.kill()
  first, second = (json.loads(Path(f"seen{host}.json").read_text()) for host in "01")
  return {name: (first[name], second[name]) for name in first}


@pytest.mark.skipif(sys.platform != "linux", reason="It needs /proc/self/cwd.")
def test_two_hosts(project, tmp_path):
  gcs = empty_bucket()
  for host in "01":
    shutil.copytree(".", f"host{host}", ignore=shutil.ignore_patterns("host?"))
  shutil.rmtree("host1/whole")
  for path, content in snapshot("whole").items():
    gcs.set(f"run/{path.relative_to('whole')}", content)
  seen = run_both()

  def both_end(name, status, message=""):
    assert [host["status"] for host in seen[name]] == [status] * 2, seen[name]
    assert message in seen[name][0]["err"] + seen[name][1]["err"], seen[name]

  # Each host writes its own shard and hashes about one, and the writer runs no device program.
  alone = fingerprint(jnp.arange(2**16, dtype=jnp.float32).reshape(256, -1))
  for hosts in (seen["disk"], seen["bucket"]):
    for host in hosts:
      assert host["equal"] and host["attachment"] == "of 0" and host["compiled"] == []
      assert host["fingerprints"] == [alone] * 2
    shards = [{n for n in host["hashed"] if "ocdbt.process_" in n and "/d/" in n} for host in hosts]
    assert all(shards) and not shards[0] & shards[1]
  for host in "01":
    own = snapshot(f"arrays/checkpoints/rl/1/arrays/model/ocdbt.process_{host}")
    assert 2**17 <= sum(map(len, own.values())) < 2**18

  both_end("different", 2, "own0, but host 1 was given")
  both_end("unshared", 2, "is not shared: host 1 cannot see")
  both_end("unshared run", 2, "is not shared: host 1 cannot see")
  assert not list(Path().glob("own*")) and not list(Path().glob("host?/run"))

  both_end("last save", 1, "No space left on device")
  assert seen["left"][0] == ["2"]
  both_end("export fails", 1, "hf: No space left on device")
  both_end("resume", 0)
  assert [line["step"] for line in read_lines(Path("run/metrics.jsonl"))] == [1, 2, 3, 4]
  assert {"hf", "eval.json", "report.html"} < {*os.listdir("run")}
  store = Workdir("run").store
  assert store.newest(store.all()).name == "rl/4"

  for mode, lines in {"eval": None, "sample": 3, "export": 1, "report": 1}.items():
    both_end(mode, 0)
    printed = [len(host["out"].splitlines()) for host in seen[mode]]
    assert printed[0] and printed == [lines or printed[0], 0]
  both_end("in bucket", 0)
  run = bucket_kills.download(gcs, tmp_path / "download")
  assert [line["step"] for line in read_lines(run / "metrics.jsonl")] == [1, 2, 3, 4, 5]
  assert sorted(os.listdir(run / "exports")) == ["rl-4-bfloat16-1", "rl-4-float32-1"]
  assert len(list(run.glob("evaluations/eval-*"))) == 1
  got, wanted = (
    safetensors.numpy.load_file(f"{folder}/model.safetensors")
    for folder in (run / "exports/rl-4-bfloat16-1", "whole/hf")
  )
  for name, weight in wanted.items():
    assert (got[name] == weight.astype(jnp.bfloat16)).all()
  assert not [name for name in gcs.objects if "/." in name]
