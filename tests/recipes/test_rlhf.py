"""The preference recipes whole, on pairs in which `a` is always better than `b`."""

import dataclasses
import json
import shutil

import jax
import pytest

import rl_lm
from rl_lm.commands.plan.describe import describe_run
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.recipes.rlhf import rlhf_from
from rl_lm.rewards.reward_model import RewardModel
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.training.job import Job
from rl_lm.training.learner import Learner
from rl_lm.training.stage import Stage
from rl_lm.types import Example
from tests.commands.conftest import read_lines, write_rows
from tests.helpers import episode, oracle

ASKED = []


def small(name, folder, changes=None):
  rows = [{"prompt": f"{n}=", "chosen": "a" * (1 + n % 3), "rejected": "bb"} for n in range(30)]
  path = write_rows(folder / "pairs.jsonl", [*rows, rows[0] | {"rejected": "b" * 9}])
  keys = {
    "model": {"name": "scratch", "scratch": {"layers": 1, "width": 16, "heads": 2}},
    "data": {"train": f"{path}@train", "eval": f"{path}@test"},
    "rollout": {"prompts_per_step": 4, "max_new_tokens": 8},
    "optimizer": {"learning_rate": 1e-2, "measure_spectrum_every": 0},
    "rl.steps": 3,
    "mesh.data": 1,
  }
  if name == "rlhf":
    keys |= {"supervised": {"steps": 2, "batch_size": 4}}
    keys |= {"rlhf": {"reward_steps": 3, "pairs_per_step": 4, "reward_learning_rate": 1e-2}}
  return changed(changed(rl_lm.load_config(name), keys), changes or {})


def check_modes(workdir, results):
  """A new export, evaluation and report must repeat training's own."""
  weights = (workdir / "hf/model.safetensors").read_bytes()
  shutil.rmtree(workdir / "hf")
  (workdir / "report.html").unlink()
  for mode in ("export", "report", "eval"):
    assert main([f"--mode={mode}", f"--workdir={workdir}"]) == 0
  assert (workdir / "hf/model.safetensors").read_bytes() == weights
  assert (workdir / "report.html").exists()
  again = json.loads((workdir / "eval.json").read_text())["after"]
  assert again["sets"]["test"] == results["after"]["sets"]["test"]


def test_dpo_learns_to_rank_held_out_pairs(tmp_path, capsys):
  results = rl_lm.train(small("dpo", tmp_path), workdir := tmp_path / "run")
  assert (results["before"]["abstain"], results["after"]["correct"]) == (1, 1)
  first, *_, last = read_lines(workdir / "metrics.jsonl")
  assert first["loss"] == pytest.approx(0.6931, abs=1e-4) and last["margin"] > 0 < last["entropy"]
  check_modes(workdir, results)
  assert main(["--mode=sample", f"--workdir={workdir}", "--prompt=1="]) == 0
  assert json.loads(capsys.readouterr().out.splitlines()[-1])["prompt"] == "1="
  exported = [f"--config={workdir}/config.json", f"--config.model.name={workdir}/hf"]
  assert main(["--mode=eval", f"--workdir={tmp_path}/other", *exported]) == 2
  assert "would rank all pairs equal" in " ".join(capsys.readouterr().err.split())


def test_a_warm_start_trains_on_dpos_own_tokens_and_keeps_its_pairs(tmp_path, monkeypatch):
  shown = []

  def update(self, episodes):
    shown.extend(tuple(e.tokens) for e in episodes)
    return []

  def stop(*arguments):
    raise UserError("Stopped before RL")

  monkeypatch.setattr(Learner, "update", update)
  monkeypatch.setattr(PromptEncoder, "response", lambda self, example, text: (7,) * len(text))
  monkeypatch.setattr(Job, "evaluate_before", stop)
  config = small("dpo", tmp_path, {"supervised.steps": 1})
  with pytest.raises(UserError, match="Stopped before RL"):
    rl_lm.train(config, tmp_path / "run")
  assert {token for tokens in shown for token in tokens} == {7}
  with pytest.raises(UserError, match="max_new_tokens, was '8' and is now '2'"):
    rl_lm.train(changed(config, {"rollout.max_new_tokens": 2}), tmp_path / "run")


def test_transformers_gives_an_exported_reward_model_the_same_scores(tmp_path):
  config = small("reward_model", tmp_path, {"model.lora.rank": 2, "rl.steps": 6})
  results = rl_lm.train(config, workdir := tmp_path / "run")
  assert (results["before"]["abstain"], results["after"]["correct"]) == (1, 1)
  check_modes(workdir, results)
  assert not (workdir / "hf/adapter").exists()
  transformers = oracle() and oracle("transformers")
  tokenizer = transformers.AutoTokenizer.from_pretrained(workdir / "hf")
  model = transformers.AutoModelForSequenceClassification.from_pretrained(workdir / "hf")
  saved = json.loads((workdir / "evaluations/test-6.json").read_text())["samples"]["test"]
  texts = [pick["prompt"] + pick["answer"] + tokenizer.eos_token for (pick,) in saved]
  scores = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].tolist()
  assert scores == pytest.approx([pick["parts"]["chosen"] for (pick,) in saved], abs=1e-5)

  reward = RewardModel(str(workdir / "hf"), config=config)
  answered = [
    dataclasses.replace(episode([1], [1]), example=Example("d:1", x["prompt"]), text=x["answer"])
    for (x,) in saved
  ]
  assert [score.total for score in reward(answered)] == pytest.approx(scores, abs=1e-5)


def recording(job):
  def pairs():
    ASKED.append(sorted(job.run.params))
    return job.examples

  return rlhf_from(job, pairs, **job.config.rlhf)


recording.reads_pairs = True


def test_rlhf_stopped_in_every_stage_ends_as_an_unbroken_run(tmp_path, monkeypatch):
  config = small("rlhf", tmp_path, {"checkpoint.every": 1, "rollout.max_staleness": 1})
  results = rl_lm.train(config, whole := tmp_path / "whole")
  assert results["after"]["sets"]["reward_model/test"]["correct"] == 1
  assert "reward_model/test" in (whole / "report.html").read_text()

  log, stops = Stage.log, [("supervised", 2), ("reward_model", 2), ("rl", 1), ("rl", 3)]

  def log_or_stop(stage, *arguments):
    log(stage, *arguments)
    if stops[:1] == [(stage.name, stage._state.run.step)]:
      raise InterruptedError(stops.pop(0))

  monkeypatch.setattr(Stage, "log", log_or_stop)
  config.recipe, broken = f"{__name__}:recording", tmp_path / "broken"
  ASKED.clear()
  while stops:
    with pytest.raises(InterruptedError):
      rl_lm.train(config, broken)
  assert ASKED == [["policy"]] * 2
  shutil.rmtree(broken / "reward_model/hf")  # It is made again from its checkpoint.
  assert rl_lm.train(config, broken) == results
  for stage in ("", "reward_model", "supervised"):
    assert read_lines(broken / stage / "metrics.jsonl") == read_lines(
      whole / stage / "metrics.jsonl"
    )
  for name in ("hf/model.safetensors", "reward_model/hf/model.safetensors"):
    assert (broken / name).read_bytes() == (whole / name).read_bytes()
  check_modes(whole, results)


@pytest.mark.parametrize(
  ("name", "change", "named"),
  [
    ("rlhf", {"reward.name": "none"}, "nothing reads"),
    ("rlhf", {"rlhf.reward_steps": 0}, "at least 1"),
    ("rlhf", {"bradley_terry.margin": -1.0}, "margin"),
    ("reward_model", {"eval.collector": ""}, "compare_pairs"),
  ],
)
def test_a_bad_setting_is_refused_before_any_stage(tmp_path, name, change, named):
  with pytest.raises(UserError, match=named):
    rl_lm.train(small(name, tmp_path, change), tmp_path / "run")
  assert not list(tmp_path.glob("run/**/metrics.jsonl"))


@pytest.mark.parametrize("name", ["dpo", "reward_model", "rlhf"])
def test_rows_that_are_no_pairs_are_refused_before_any_stage(tmp_path, name):
  rows = [{"prompt": "Q", "chosen": "a", "rejected": "b"}, {"prompt": "R", "chosen": "a"}]
  path = write_rows(tmp_path / "mixed.jsonl", rows)
  config = small(name, tmp_path, {"data": {"train": str(path), "eval": "", "row_function": ""}})
  with pytest.raises(UserError, match=r"mixed.jsonl:2 has no `chosen` and `rejected`"):
    rl_lm.train(config, tmp_path / "run")
  assert not list(tmp_path.glob("run/**/metrics.jsonl"))


@pytest.mark.parametrize(("name", "row"), [("dpo", 384), ("reward_model", 384), ("rlhf", 256)])
def test_a_plan_has_room_for_a_prompt_with_both_responses(tmp_path, name, row):
  limits = {"max_prompt_tokens": 129, "max_new_tokens": 128}
  config = small(name, tmp_path, {"rollout": limits, "rl.microbatch_tokens": 128})
  _, programs = describe_run(config, jax.devices()[:1])
  assert [program.positions for program in programs if program.name == "gradient"] == [row]
