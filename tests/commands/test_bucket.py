"""Workdirs in a bucket, against a stand-in for Cloud Storage on loopback."""

import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from benchmarks import kills
from benchmarks.bucket_kills import WORKDIR, download, replay
from rl_lm.checkpoints import bucket, files, lease
from rl_lm.checkpoints.lock import locked
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import RunError, UserError
from rl_lm.main import main
from rl_lm.training import logs
from tests.commands.conftest import command, snapshot
from tests.commands.gcs import empty_bucket


@pytest.fixture(autouse=True)
def gcs():
  return empty_bucket()


def run(*flags, **keys):
  return main(command(f"--workdir={WORKDIR}", *flags, **keys))


def upload(gcs):
  for path, content in snapshot("whole").items():
    gcs.set(f"run/{path.relative_to('whole')}", content)


def saved(gcs):
  return sorted({name.split("/")[3] for name in gcs.objects if "checkpoints/rl/" in name})


def test_a_run_ends_as_a_local_one_does_wherever_a_kill_lands(project, gcs, tmp_path):
  assert run() == 0
  changes = list(gcs.history)
  assert kills.differences(download(gcs, tmp_path / "unbroken"), Path("whole")) == []
  # Just before a checkpoint counts, with its logs ahead, and in the middle of the export.
  for number, last in enumerate(["rl/4/record.json", "hf/model.safetensors"]):
    count = next(i for i, (name, _) in enumerate(changes, 1) if name.endswith(last))
    replay(gcs, changes[:count])
    assert Workdir(WORKDIR).store.steps("rl") == [2, 4][: number + 1]
    assert run() == 0
    assert kills.differences(download(gcs, tmp_path / str(number)), Path("whole")) == []


def test_a_damaged_checkpoint_is_kept_and_pruning_takes_the_checksums_first(project, gcs, caplog):
  upload(gcs)
  gcs.set("run/checkpoints/rl/4/record.json", b"{}")
  store = Workdir(WORKDIR).store
  assert store.recover().name == "rl/2" and "Falling back to rl/2" in caplog.text
  assert saved(gcs) == ["2", "4.damaged-1"]
  upload(gcs)
  gcs.history.clear()
  store.prune("rl", keep=1, best=None)
  assert gcs.history[0] == ("run/checkpoints/rl/2/SHA256SUMS", None)
  assert saved(gcs) == ["4", "4.damaged-1"]


def test_a_refused_read_is_not_taken_for_damage(project, gcs, capsys):
  upload(gcs)
  gcs.refusals["GET .*rl/4/arrays/policy.params/d/"] = 403
  assert run() == 1
  assert "Cannot read" in capsys.readouterr().err and saved(gcs) == ["2", "4"]


def test_a_failed_last_save_ends_the_run(project, gcs, capsys):
  upload(gcs)
  gcs.refusals["POST .*rl/5/SHA256SUMS"] = 403
  assert run(rl__steps=5, checkpoint__keep=1) == 1
  assert "Cannot write gs://bucket/run/checkpoints/rl/5" in capsys.readouterr().err
  assert Workdir(WORKDIR).store.steps("rl")[-1] == 4


def test_the_other_modes_read_the_workdirs_own_config(project, gcs, capsys):
  upload(gcs)
  assert main([f"--workdir={WORKDIR}", "--mode=export", "--checkpoint=rl/2"]) == 0
  assert json.loads(gcs.objects["run/hf/rl_lm.json"][1])["source"] == "rl/2"
  old = gcs.objects["run/exports/rl-4-float32-1/model.safetensors"][1]
  assert old == Path("whole/hf/model.safetensors").read_bytes()
  assert main([f"--workdir={WORKDIR}", "--mode=eval"]) == 2
  assert f"--config={WORKDIR}/config.json" in capsys.readouterr().err
  assert main([f"--workdir={WORKDIR}", "--mode=eval", f"--config={WORKDIR}/config.json"]) == 0
  after = json.loads(gcs.objects["run/eval.json"][1])["after"]
  assert after == json.loads(Path("whole/eval.json").read_text())["after"]


def test_logs_upload_each_line_once(gcs, monkeypatch):
  monkeypatch.setattr(logs, "PUSH_SECONDS", 0)
  append, folder = bucket.append, Workdir(WORKDIR).path

  def write(start, stop):
    log = logs.Logs(folder, folder / "board", start)
    for step in range(start + 1, stop + 1):
      log.write(step, {"reward": 1.0}, [{"completion": "a" * 999}])
    log.sync()
    lines = gcs.objects["run/samples.jsonl"][1].splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, stop + 1))

  write(0, 12)
  assert len(gcs.uploaded) > 12
  assert sum(size for _, size in gcs.uploaded) == sum(len(x) for _, x in gcs.objects.values())
  # As if every request were sent again, after its answer had been lost.
  monkeypatch.setattr(bucket, "append", lambda *args: append(*args) and append(*args))
  write(5, 8)
  gcs.set(f"run/board/{bucket.PIECE}", b"left by a kill")
  write(8, 8)
  assert not [name for name in gcs.objects if name.endswith(bucket.PIECE)]


@pytest.fixture
def short_lease(monkeypatch):
  monkeypatch.setattr(lease, "RENEW_SECONDS", 0.02)


def test_a_second_writer_is_refused(gcs, short_lease):
  folder = Workdir(WORKDIR).path
  refused = pytest.raises(UserError, match=f"in use by process {os.getpid()}")
  with locked(folder), refused, locked(folder):
    pass
  assert not gcs.objects


def test_a_silent_writer_is_replaced_and_then_stops(gcs, short_lease, monkeypatch, caplog):
  folder = Workdir(WORKDIR).path
  with subprocess.Popen(["true"]) as ended:
    pass
  gcs.set("run/.lock", f"process {ended.pid} on {socket.gethostname()}".encode())
  with locked(folder):
    assert "Waiting" not in caplog.text
  monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.0)
  gcs.set("run/.lock", b"process 1 on another machine")
  with locked(folder):
    assert "Waiting" in caplog.text
    files.write_bytes(folder / "early", b"")
    gcs.set("run/.lock", b"process 2 on another machine")
    with pytest.raises(RunError, match="has taken over"):
      files.write_bytes(folder / "late", b"")
  assert sorted(gcs.objects) == ["run/.lock", "run/early"]


@pytest.mark.parametrize(
  ("workdir", "refusals", "named"),
  [
    ("gs://absent/run", {}, "There is no bucket absent"),
    (WORKDIR, {"": 401}, "Cannot list .*gcloud auth"),
    (WORKDIR, {"POST": 403}, "Cannot write in the workdir.*Storage Object User"),
    ("gs://bucket", {}, "must be gs://BUCKET/FOLDER"),
    ("gs://bucket/run*", {}, "must be gs://BUCKET/FOLDER"),
    ("gs://bucket/a/../b", {}, "must be gs://BUCKET/FOLDER"),
    ("s3://bucket/run", {}, "must be a local path or gs://"),
  ],
)
def test_a_bucket_that_cannot_be_used_is_named(gcs, workdir, refusals, named, capsys, caplog):
  gcs.refusals |= refusals
  assert main(["--config=grpo:tiny", f"--workdir={workdir}"]) == 2
  assert re.search(named, capsys.readouterr().err, re.DOTALL) and "Traceback" not in caplog.text
