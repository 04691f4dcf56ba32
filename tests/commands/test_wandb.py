"""The real package, offline. What it would upload is read back from its files."""

import json
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from unittest.mock import Mock

import pytest

from rl_lm.checkpoints.workdir import Workdir
from rl_lm.config import default_config
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.training.wandb_log import WandbLog
from tests.commands.conftest import command, read_lines
from tests.helpers import oracle


@pytest.fixture(scope="module")
def wandb(tmp_path_factory):
  with pytest.MonkeyPatch.context() as patch:
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
      patch.delenv(name)
    patch.setenv("WANDB_MODE", "offline")
    patch.setenv("WANDB_ERROR_REPORTING", "false")
    patch.setenv("WANDB_X_DISABLE_STATS", "true")
    for kind in ("CONFIG", "CACHE", "DATA"):
      patch.setenv(f"WANDB_{kind}_DIR", str(tmp_path_factory.mktemp("wandb")))
    yield (package := oracle("wandb"))
    package.teardown()


def read_back(workdir):
  """Returns the records of every session by kind. A file is a LevelDB log after 7 bytes."""
  from wandb.proto.wandb_internal_pb2 import Record

  found = {}
  for path in sorted(Path(workdir).glob("wandb/offline-run-*/*.wandb")):
    content, at, data = path.read_bytes(), 7, b""
    while at < len(content):
      size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
      data += content[at + 7 : (at := at + 7 + size)]
      at += -at % 2**15 if -at % 2**15 < 7 else 0
      if kind in (1, 4):  # A whole record, or the last piece of one.
        record, data = Record.FromString(data), b""
        name = record.WhichOneof("record_type")
        found.setdefault(name, []).append(getattr(record, name))
  return found


def as_dict(items):
  return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def log_to(folder, name="sums"):
  config = default_config()
  config.log.wandb_project = name
  return WandbLog(config, Workdir(folder))


def test_it_can_be_turned_on_at_a_resume_and_goes_on_in_one_run(wandb, project):
  assert not Path("whole/wandb").exists()
  for steps in (5, 6):
    assert main(command("--workdir=whole", rl__steps=steps, log__wandb_project="sums")) == 0
  found = read_back("whole")
  assert len(found["run"]) >= 2 and len({(run.project, run.run_id) for run in found["run"]}) == 1
  assert as_dict(found["run"][-1].config.update)["rl"]["steps"] == 6
  history = [as_dict(record.item) for record in found["history"]]
  logged = [{k: x for k, x in line.items() if not k.startswith("_")} for line in history]
  assert logged == read_lines(Path("whole/metrics.jsonl"), timings=True)[4:]
  summary = as_dict(item for record in found["summary"] for item in record.update)
  results = json.loads(Path("whole/eval.json").read_text())
  assert summary["test/after/reward"] == results["after"]["reward"]
  assert main(command("--workdir=whole", rl__steps=6)) == 0


def test_each_stage_has_its_own_steps_and_a_failure_only_warns(wandb, tmp_path, caplog):
  log = log_to(tmp_path)
  with log.running():
    log.write("supervised", 9, {"loss": 2.0})
    log.write("rl", 1, {"loss": 1.0})
    log._run.finish()  # From now on it raises.
    for step in (2, 3):
      log.write("rl", step, {"loss": 0.5})
    log.write_results({"after": {"score": 1.0}})
  assert caplog.text.count("Weights & Biases failed") == 1
  found = read_back(tmp_path)
  axes = {metric.name: metric.step_metric for metric in found["metric"]}
  assert (axes["loss"], axes["supervised/loss"]) == ("step", "supervised/step")
  warm, rl = (as_dict(record.item) for record in found["history"])
  assert (warm["supervised/step"], warm["supervised/loss"], rl["step"], rl["loss"]) == (9, 2, 1, 1)


def test_a_refusal_at_the_start_is_an_error_but_an_outage_is_not(wandb, tmp_path, monkeypatch):
  with pytest.raises(UserError, match=r"refused.*a/b"), log_to(tmp_path, "a/b").running():
    pass

  # W&B 0.32's words for a server that answers with these statuses.
  messages = ("returned error 401: {}", "context deadline exceeded\nwhile retrying: HTTP 503")
  monkeypatch.setattr(wandb, "init", Mock(side_effect=map(wandb.errors.CommError, messages)))
  with pytest.raises(UserError, match=r"refused.*401"), log_to(tmp_path).running():
    pass
  first = (tmp_path / "wandb/run.json").read_text()
  with (log := log_to(tmp_path)).running():
    log.write("rl", 1, {"loss": 1.0})
  assert (tmp_path / "wandb/run.json").read_text() != first  # With no checkpoint, a new run.


# The second is what Python makes of a folder called wandb.
@pytest.mark.parametrize("found", [None, module_from_spec(ModuleSpec("wandb", None))])
def test_a_missing_package_is_named_before_any_write(found, tmp_path, monkeypatch, capsys):
  monkeypatch.setitem(sys.modules, "wandb", found)
  flags = ["--config=grpo:tiny", f"--workdir={tmp_path}", "--config.log.wandb_project=sums"]
  assert main(flags) == 2
  assert "'.[wandb]'" in capsys.readouterr().err and not list(tmp_path.glob("[!.]*"))
