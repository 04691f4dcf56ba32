"""RLAIF's labels, their resuming, and what a run with an endpoint leaves in its workdir."""

import json
import re

import pytest
import tenacity

import rl_lm
from rl_lm import command_line
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.recipes import judge_labels
from rl_lm.recipes.rlvr import warm_start
from rl_lm.rewards.judges import client
from tests.commands.conftest import assert_trained
from tests.rewards.judges.server import completion, serving, status

KEY = "sk-test-0123456789abcdefghij"


def likes_length(request):
  """With a liking for the first position: the longer response gets 0.9 there, and 0.5 if second."""
  if "<response>" in request.text:
    rating = str(len(request.text) % 8 + 2)
    return completion(rating, {rating: 1.0})
  texts = re.findall(r"<response \w>\n(.*?)\n</response", request.text, re.DOTALL)
  first = 0.9 if texts and len(texts[0]) > len(texts[1]) else 0.5
  return completion("A", {"A": first, "B": 1 - first})


@pytest.fixture
def server(monkeypatch):
  monkeypatch.setattr(client, "_BACKOFF", tenacity.wait_none())
  monkeypatch.setattr(judge_labels, "_PART", 8)
  monkeypatch.setenv("MY_KEY", KEY)
  with serving() as server:
    server.answer = likes_length
    yield server


@pytest.fixture
def labels_only(monkeypatch):
  """Ends the recipe once it has its pairs, and returns them."""

  def label(job, pairs, held_out, **options):
    warm_start(job)
    raise StopIteration(pairs())

  def run(config, workdir):
    with pytest.raises(StopIteration) as stopped:
      rl_lm.train(config, workdir)
    return [(pair.prompt, pair.fields) for pair in stopped.value.value]

  monkeypatch.setattr("rl_lm.recipes.rlaif.rlhf_from", label)
  return run


def config_for(server, changes=(), name="rlaif:tiny"):
  judge = {"model": "wise", "url": server.url, "cache": "none", "key_variable": "MY_KEY"}
  config = changed(rl_lm.load_config(name), {"judge": judge, "mesh.data": 1, "judge.retries": 0})
  return changed(config, dict(changes))


def from_file(server, tmp_path, rows, **options):
  (path := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
  changes = {"data": {"train": str(path), "eval": ""}, "supervised.steps": 0}
  return config_for(server, changes | {"rlaif": {"responses": "x, y", **options}})


def test_a_files_pairs_get_soft_labels_from_both_orders(server, tmp_path, labels_only, caplog):
  rows = [
    {"prompt": "1", "x": "long", "y": "no"},
    {"prompt": "2", "x": True, "y": [{"role": "assistant", "content": "longer"}]},
    {"prompt": "3", "x": "same", "y": "same"},
    {"prompt": "4", "x": "refused", "y": "?"},
    {"prompt": "5", "x": "too long " * 9, "y": "?"},
  ]
  server.answer = lambda r: r.reply(400, "No.") if "refused" in r.text else likes_length(r)
  pairs = labels_only(from_file(server, tmp_path, rows), tmp_path / "run")
  assert dict(pairs) == {
    "1": {"chosen": "long", "rejected": "no", "probability": pytest.approx(0.7)},
    "2": {"chosen": "longer", "rejected": "true", "probability": pytest.approx(0.7)},
  }
  folder = tmp_path / "run/judge_labels"
  saved = map(json.loads, (folder / "train.jsonl").read_text().splitlines())
  assert [(row.pop("prompt"), row) for row in saved] == pairs
  summary = json.loads((folder / "train_summary.json").read_text())
  counts = {"labelled": 2, "failed": 1, "equal": 1}
  assert summary == pytest.approx(
    counts | {"mean_probability": 0.7, "orders_agree": 0, "first_position": 0.7}
  )
  assert "failed on 1 of 4 pairs, first on pairs.jsonl:4" in caplog.text
  assert "Dropped 1 of the 5 pairs" in caplog.text

  server.answer = likes_length
  server.requests.clear()
  mended = dict(labels_only(from_file(server, tmp_path, rows), tmp_path / "run"))
  assert mended.pop("4")["chosen"] == "refused" and mended == dict(pairs)
  assert len(server.requests) == 1 + 2


def test_labelling_resumes_and_another_rubric_labels_anew(server, tmp_path, labels_only):
  config = config_for(server, {"supervised.steps": 0, "rlaif.pairs": 16, "data.eval": ""})
  whole = labels_only(config, tmp_path / "whole")
  assert len(whole) == 16 and len(server.requests) == 1 + 32
  server.script = [likes_length] * (1 + 16) + [status(500)] * 16
  with pytest.raises(UserError, match=r"failed on 8 of 8 pairs.*500"):
    rl_lm.train(config, tmp_path / "run")
  server.requests.clear(), server.script.clear()
  assert labels_only(config, tmp_path / "run") == whole and len(server.requests) == 1 + 16
  assert labels_only(config, tmp_path / "run") == whole and len(server.requests) == 1 + 16
  labels_only(changed(config, {"judge.rubric": "Be kind."}), tmp_path / "run")
  assert sum("Be kind." in request.text for request in server.requests) == 32


def test_two_pairs_of_one_prompt_differ(server, tmp_path, labels_only):
  config = from_file(server, tmp_path, [{"prompt": "1+2+3="}], responses="", pairs=16)
  pairs = labels_only(config, tmp_path / "run")
  assert len({fields["chosen"] for _, fields in pairs}) == 16


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"responses": "x"}, "Name two columns"),
    ({"responses": "x,z"}, "pairs.jsonl:1 has no response in a column 'z'"),
    ({"pairs": 0}, "rlaif.pairs is 0"),
    ({}, "answered 401"),
  ],
)
def test_mistakes_show_before_any_weights(server, tmp_path, monkeypatch, options, message):
  monkeypatch.setattr("rl_lm.commands.models.initial_params", lambda *_: pytest.fail("Loaded."))
  server.answer, rows = status(401), [{"prompt": "Q", "x": "a", "y": "b"}]
  with pytest.raises(UserError, match=message):
    rl_lm.train(from_file(server, tmp_path, rows, **options), tmp_path / "run")


def test_a_finished_run_goes_on_without_its_judge(server, tmp_path, monkeypatch, quick_warm_starts):
  server.script = [likes_length, status(500)]  # A failed pair is no reason to ask again now.
  results = rl_lm.train(config := config_for(server, {"rl.steps": 1}), tmp_path)
  assert results["after"]["sets"]["reward_model/held_out"]["examples"] > 0
  server.requests.clear()
  monkeypatch.delenv("MY_KEY")
  rl_lm.train(changed(config, {"rl.steps": 2}), tmp_path)
  assert not server.requests and (tmp_path / "checkpoints/rl/2").exists()


def test_a_run_keeps_no_key_and_may_move_to_another_server(server, tmp_path, quick_warm_starts):
  def sometimes_echoes(request):
    echo = request.headers["Authorization"]
    return request.reply(500, echo) if len(server.requests) % 5 == 0 else likes_length(request)

  server.answer = sometimes_echoes
  config = config_for(server, {"rl.steps": 1, "log.groups": 8}, "rlaif_direct:tiny")
  rl_lm.train(config, tmp_path)
  assert_trained(tmp_path)
  assert "repeats the key" in (tmp_path / "samples.jsonl").read_text()
  assert not any(KEY.encode() in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())

  with pytest.raises(UserError, match=r"judge\.rubric was"):
    rl_lm.train(changed(config, {"judge.rubric": "Be kind."}), tmp_path)
  with serving() as other:
    other.answer = likes_length
    moved = {"url": other.url, "timeout": 9.0, "retries": 1, "concurrency": 2, "key_variable": ""}
    rl_lm.train(changed(config, {"judge": moved, "rl.steps": 2}), tmp_path)
    assert other.requests


@pytest.mark.parametrize("mode", ["eval", "sample"])
@pytest.mark.parametrize(
  "option",
  [
    *("judge.url={url}", "judge.key_variable=MY_KEY", "judge.cache=planted"),
    *("judge.factory=theirs.py:Judge", "reward.checker=theirs.py:check"),
  ],
)
def test_a_saved_config_chooses_no_server_key_or_code_unasked(server, tmp_path, mode, option):
  key, value = option.format(url=server.url).split("=")
  changes = {key: value, "eval.collector": "best_of_n", "best_of_n.scorer": "judge"}
  config = changed(rl_lm.load_config("rlaif_direct:tiny"), changes)
  (tmp_path / "checkpoints").mkdir()
  (tmp_path / "checkpoints/run.json").touch()
  (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
  flags = [f"--mode={mode}", f"--workdir={tmp_path}"]
  with pytest.raises(UserError, match=f"(sets|names code as) {key}"):
    command_line.parse(flags, "")
  assert command_line.parse([*flags, f"--config.{key}={value}"], "").config[key] == value


def test_a_key_in_the_url_is_never_saved(server, tmp_path):
  config = rl_lm.load_config("rlaif:tiny")
  config.judge.url = server.url.replace("//", f"//me:{KEY}@")
  with pytest.raises(UserError, match="a password") as raised:
    rl_lm.train(config, tmp_path / "run")
  assert KEY not in str(raised.value) and not (tmp_path / "run").exists() and not server.requests
