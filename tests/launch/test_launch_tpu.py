"""`launch_tpu.sh` against a stand-in gcloud, with a trainer that only notes how it was started."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.launch.conftest import ROOT
from tests.launch.gcloud import ZONE

WORKDIR = "--workdir=gs://bucket/run"
SPOT = "--type=v5litepod-16", "--spot"
AWKWARD = [
  '--config.data.instruction=Say "I don\'t know",  or $(touch ~/sprung) `touch ~/sprung` $HOME',
  "--config.data.system_prompt=two\nlines\n\n",
  *("", " ", "~", "~/x", "*", "a\\b\\", "'", "''", "&", "!!", "; exit", "#", "é 漢", "--dry-run"),
]


def test_a_slice_from_creation_to_deletion(cloud):
  cloud.set(project="mine")
  cloud.environment["CLOUDSDK_CORE_PROJECT"] = "mine"
  assert "machines NONE, request NONE" in cloud("status")
  output = cloud("start", *SPOT, "--pip=sympy>=1", "--", WORKDIR, "--forever")
  assert "WAITING_FOR_RESOURCES" in output and f"logs pod --zone={ZONE} --project=mine" in output
  (create,) = cloud.calls("create")
  assert {"--spot", "--accelerator-type=v5litepod-16"} <= set(create)
  for worker in (0, 1):
    assert cloud.runs(worker)[0]["argv"] == ["--distributed", WORKDIR, "--forever"]
    venv, install = (cloud.home(worker) / "installed").read_text().splitlines()
    assert "--python >=3.11" in venv and "jax[tpu] sympy>=1 as of 2" in install
  assert "w-0: running\nw-1: running" in cloud("status")

  following = cloud.begin("logs", "pod", f"--zone={ZONE}", "--worker=1")
  cloud("stop")
  assert "training on 1" in following.communicate()[0] and following.returncode == 143
  assert "w-0: ended with status 143\nw-1: ended with status 143" in cloud("status")
  assert not cloud.calls("delete")
  cloud("delete")
  assert cloud.state["request"] is None
  assert "no pod to delete" in cloud("delete", status=2)


def test_arguments_arrive_intact_also_on_resume_and_from_a_dry_run(pod):
  value = "".join(AWKWARD)
  pod("start", f"--env=TOKEN=hush{value}", "--", WORKDIR, *AWKWARD)
  pod("logs"), pod("logs", "--worker=1")
  pod("resume")
  pod("logs"), pod("logs", "--worker=1")
  assert "hush" not in str(pod.calls())

  pod.set(machines=None, request=None, outcome=["READY", "ACTIVE"])
  create, rest = pod("resume", *SPOT, "--dry-run").split("\n", 1)
  subprocess.run(["bash", "-ec", create], env=pod.environment, check=True)
  pod.set(machines="READY", request="ACTIVE")
  subprocess.run(["bash", "-ec", rest], env=pod.environment, check=True)
  for worker in (0, 1):
    for run in pod.runs(worker, 3):
      assert run["argv"] == ["--distributed", WORKDIR, *AWKWARD]
      assert run["env"]["TOKEN"] == f"hush{value}"
  assert not list(pod.folder.parent.rglob("sprung"))


@pytest.mark.parametrize(
  ("words", "printed"),
  [
    (["start", *SPOT, "--env=A=hush", "--", WORKDIR], "rl_lm.main --distributed --workdir=gs:"),
    (["create", "--type=v4-32", "--replace"], "queued-resources delete pod --quiet"),
    (["create", "--type=v6e-8", "--create-flag=--reserved"], "=v2-alpha-tpuv6e --reserved"),
    (["logs", "--internal-ip"], "ssh pod --worker=0 --internal-ip"),
    (["status"], "--worker=all"),
    (["stop"], "kill -TERM"),
    (["delete"], "queued-resources delete pod --force"),
  ],
)
def test_a_dry_run_prints_commands_and_changes_nothing(pod, words, printed):
  output = pod(words[0], "--dry-run", *words[1:])
  assert printed in output and "hush" not in output
  assert not pod.calls() and not Path(pod.environment["HOME"]).exists()


def test_the_working_tree_is_sent_without_ignored_files_or_secrets(pod):
  key = "-----BEGIN " + "PRIVATE KEY-----"
  sent = {".gitignore": "runs/", "mine/a b'\n.py": "1", "-r.py": "2", "secret_words.py": "3"}
  kept = {"runs/big": "", ".env": "", "mine/id.pem": "", "project-12ab.json": f'{{"k": "{key}"}}'}
  pod.write(sent | kept | {"setup.py": "staged", "gone.py": ""})
  pod.git("add", "setup.py", "gone.py", ".env")
  pod.write({"setup.py": "edited"})
  (pod.checkout / "gone.py").unlink()
  output = pod("start", "--", WORKDIR, "--config=./secret_words.py:tiny")
  assert "Not sending project-12ab.json" in output and "warning" not in output
  code = Path(pod.runs(1)[0]["cwd"])
  assert all((code / name).read_text() == x for name, x in (sent | {"setup.py": "edited"}).items())
  assert not any((code / name).exists() for name in (*kept, "gone.py", ".git"))

  pod("logs"), pod("logs", "--worker=1")
  (code / "output").touch()
  (pod.checkout / "-r.py").unlink()
  pod("start", "--", WORKDIR)
  assert not Path(pod.runs(1, 2)[1]["cwd"], "-r.py").exists() and (code / "output").exists()


def test_a_preempted_request_is_replaced_only_when_asked_and_the_same_code_resumes(cloud):
  cloud.write({"reward.py": "first"})
  cloud("start", *SPOT, "--", WORKDIR, "--forever")
  installed = (cloud.home(0) / "installed").read_text()
  cloud.write({"reward.py": "edited since"})
  cloud.preempt()
  assert "resume --replace" in cloud("status")
  assert "Add --replace" in cloud("resume", status=2)
  assert "Add --replace" in cloud("start", *SPOT, "--", "--workdir=gs://other", status=2)
  assert not cloud.calls("delete")

  cloud.set(coming=[["PREEMPTED", "ACTIVE"], ["DELETING", "SUSPENDING"], [None, "SUSPENDED"]])
  cloud("resume", "--replace")
  (delete,), (first, second) = cloud.calls("delete"), cloud.calls("create")
  assert "--force" not in delete and first == second
  (run,) = cloud.runs(1)
  assert WORKDIR in run["argv"] and Path(run["cwd"], "reward.py").read_text() == "first"
  assert (cloud.home(0) / "installed").read_text() == installed

  assert "already has a run" in cloud("resume", "--replace", status=2)
  assert len(cloud.calls("delete")) == 1


def test_starting_twice_starts_one_run(cloud):
  cloud.set(drops="worker_start")
  os.mkfifo(queue := cloud.folder / "wait")
  with cloud.begin("start", "pod", f"--zone={ZONE}", *SPOT, "--", WORKDIR, "--forever") as first:
    with queue.open("w"):  # The first is now waiting for the slice.
      assert f"Process {first.pid} is already" in cloud("start", "--", WORKDIR, status=2)
    assert "w-1: already running" in first.communicate()[0] and first.returncode == 0
  assert "already has a run" in cloud("start", "--", "--workdir=gs://other", status=2)
  assert [len(cloud.runs(worker)) for worker in (0, 1)] == [1, 1]
  assert WORKDIR in cloud("resume", *SPOT, "--dry-run")


def test_a_start_that_was_killed_does_not_block_the_next(cloud):
  os.mkfifo(queue := cloud.folder / "wait")
  first = cloud.begin("start", "pod", f"--zone={ZONE}", *SPOT, "--", WORKDIR, "--mistake")
  with first, queue.open("w"):
    first.kill()
  queue.unlink()
  cloud("resume")
  assert len(cloud.calls("create")) == 1 and "training on 0" in cloud("logs", status=2)


def test_a_slice_that_was_made_without_a_request_is_reused_and_deleted(cloud):
  cloud.set(machines="READY", workers=1)
  assert "nothing has been started" in cloud("logs", status=1)
  assert "vanishes with the slice" in cloud("start", "--", "--workdir", "~/my run")
  assert list((cloud.home(0) / "my run").iterdir()) == [] and cloud.runs(0)
  cloud("logs")
  cloud("delete")
  assert not cloud.calls("create") and cloud.state["machines"] is None


@pytest.mark.parametrize(
  ("state", "status", "named"),
  [
    ({"logged_in": False}, 1, "active account"),
    ({"machines": "STOPPED"}, 2, "is not running"),
    ({"outcome": [None, "FAILED"], "request": "FAILED"}, 2, "has failed"),
    ({"request": "ACCEPTED", "coming": [[None, "ACCEPTED"], [None, None]]}, 2, "has been deleted"),
  ],
)
def test_waiting_ends_when_no_slice_will_come(cloud, state, status, named):
  cloud.set(**state)
  assert named in cloud("create", *SPOT, "--replace", status=status)
  assert len(cloud.calls("create")) == len(cloud.calls("delete")) == ("outcome" in state)


def test_nothing_starts_if_the_workdir_is_not_shared_or_the_install_fails(pod):
  assert "do not share ~/run" in pod("start", "--", "--workdir=~/run", status=2)
  pod("start", "--pip=no-such-package", "--", WORKDIR, status=1)
  assert "w-0: not running\nw-1: not running" in pod("status")


@pytest.mark.parametrize(
  ("words", "named"),
  [
    (["start", "--", WORKDIR], "needs a type"),
    (["start", "--type=tpu7x-8", "--", WORKDIR], "--runtime"),
    (["start", *SPOT], "gs://BUCKET/RUN"),
    (["start", *SPOT, "--", WORKDIR, "--workdir=runs/a"], "gs://BUCKET/RUN"),
    (["start", *SPOT, "--", WORKDIR, "--config.data.eval=a=a.jsonl,b=a.json"], "a.json would not"),
    (["start", *SPOT, "--", WORKDIR, "--config.reward.name=../r.py:f"], "../r.py would not"),
    (["start", *SPOT, WORKDIR], "flags follow --"),
    (["start", "--env=TOKEN"], "NAME=VALUE"),
    (["start", "extra"], "one word too many"),
    (["resume"], "no earlier start"),
    (["resume", "--", WORKDIR], "only for: start"),
    (["status", "--replace"], "only for"),
    (["status", "--zone="], "--zone=ZONE"),
    (["begin"], "no command"),
  ],
)
def test_a_mistake_is_named_before_anything_is_created(cloud, words, named):
  cloud.write({".gitignore": "*.json", "a.json": "", "a.jsonl": "", "../r.py": ""})
  assert named in cloud(*words, status=2)
  assert cloud.calls() == cloud.calls("list")


def test_it_keeps_to_what_bash_3_has():
  newer = (
    r"(declare|local) -[Agn]|mapfile|readarray|coproc|wait -n|\[\[ -v |&>>|\|&|;;?&|\[-\d+\]"
    r"|\$\{\w+(\[@\])?(,|\^|@[A-Za-z])|\{\w+\}[<>]|set -\w*u"
  )
  lines = (ROOT / "launch_tpu.sh").read_text().splitlines()
  assert [line for line in lines if re.search(newer, line) and not line.startswith("#")] == []
