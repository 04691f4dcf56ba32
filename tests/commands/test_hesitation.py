"""The frontier, and cascades and votes over saved models."""

import json
import shutil

import numpy as np
import pytest

import rl_lm
from rl_lm.commands import cascade_methods, cascade_models
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.evaluation import cascades, plots
from rl_lm.main import main
from rl_lm.types import Episode
from tests.commands.conftest import read_lines, small_config, snapshot, write_rows

TERNARY = {"reward.name": "ternary", "reward.checker": "integer", "advantage.name": "dr_grpo"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
  folder = tmp_path_factory.mktemp("frontier")
  config = changed(small_config(folder), {**TERNARY, "rl.steps": 1})
  (folder / "base.json").write_text(json.dumps(config.to_dict()))
  flags = [f"--config={folder}/base.json", f"--workdir={folder}/family", "--penalties=2,0"]
  assert main(["--mode=frontier", *flags]) == 0
  return config, folder / "family"


@pytest.fixture
def no_pictures(monkeypatch):
  monkeypatch.setattr(plots, "save", lambda *_: None)


def test_each_model_is_trained_with_its_penalty(trained):
  _, folder = trained
  # A random model is always malformed, which costs 1.5 times the penalty, or 0.5 with none.
  rewards = [read_lines(folder / f"penalty_{p}/seed_0/metrics.jsonl")[0]["reward"] for p in (0, 2)]
  assert rewards == [-0.5, -3]
  rows = json.loads((folder / "frontier.json").read_text())["frontier"]
  assert [(row["penalty"], row["scores"]) for row in rows] == [
    (penalty, {"0": 0, "2": -2}) for penalty in (0, 2)
  ]
  assert (folder / "frontier.png").read_bytes().startswith(b"\x89PNG")


def test_again_it_trains_nothing(trained, no_pictures):
  config, folder = trained
  before = snapshot(folder)
  family = rl_lm.frontier(config, folder, [0, 2])
  assert snapshot(folder) == before
  assert list(family.models().values()) == [folder / f"penalty_{p}/seed_0" for p in (2, 0)]


@pytest.mark.parametrize(
  ("changes", "penalties", "message"),
  [
    ({"reward.name": "binary"}, [0, 1], "ignores reward.error_penalty"),
    ({"reward.name": "binary, 0*ternary"}, [0, 1], "ignores reward.error_penalty"),
    ({"advantage.name": "grpo"}, [0, 1], "dr_grpo"),
    ({"rollout.group_size": 1}, [0, 1], "teaches nothing"),
    ({"data.eval": ""}, [0, 1], "data.eval"),
    *(({}, bad, "different numbers") for bad in ([], [1, 1.0], [-1], [float("nan")], "0,1", 5)),
  ],
)
def test_a_meaningless_family_is_refused(config, tmp_path, changes, penalties, message):
  with pytest.raises(UserError, match=message):
    rl_lm.frontier(changed(config, TERNARY | changes), tmp_path / "family", penalties)
  assert not (tmp_path / "family").exists()


def test_saved_models_are_sampled_afresh_and_one_at_a_time(trained, tmp_path, monkeypatch, capsys):
  run = trained[1] / "penalty_0/seed_0"
  shutil.copytree(run / "hf", tmp_path / "merged/hf")
  runs, texts = [], []
  load = cascade_models.load_policy

  def watched(config, found, own):
    assert not any(other.params for other in runs)
    runs.append(own)
    load(config, found, own)

  def abstains(self, episode):
    texts.append(tuple(episode.tokens))
    return True

  monkeypatch.setattr(cascade_models, "load_policy", watched)
  monkeypatch.setattr(cascade_methods.Asker, "_abstains", abstains)
  # The same weights each time, and greedy evaluation, which a cascade must not follow.
  flags = ["--mode=cascade", "--config.eval.temperature=0", "--prompt=1+1="]
  assert main([*flags, f"--models={run},{tmp_path}/merged"]) == 0
  assert json.loads(capsys.readouterr().out)["queries"] == len(runs) == len(set(texts)) == 2
  texts.clear()
  (answer,) = rl_lm.ask(trained[0], run / "hf", "1+1=", budget=3)
  assert answer.queries == len(set(texts)) == 3


def test_a_dwindling_batch_has_few_shapes(trained, monkeypatch):
  (model,) = cascade_models.open_models(trained[0], trained[1] / "penalty_0/seed_0")
  rows = []
  monkeypatch.setattr(cascade_models, "Sampler", lambda *given, **_: rows.append(given[-1]))
  monkeypatch.setattr(cascade_models.GroupCollector, "__call__", lambda *_: [])
  for count in (100, 63, 40, 32, 31, 1):
    model.sampler(0)([None] * count, 1)
  assert rows == [64, 32, 32, 32, 16, 1]


def test_a_frontiers_folder_stands_for_its_models(trained, monkeypatch, capsys):
  config, folder = trained
  saved = cascade_models.open_models(config, folder)
  assert [model.name for model in saved] == [str(folder / f"penalty_{p}/seed_0") for p in (2, 0)]
  monkeypatch.setattr(cascade_methods.Asker, "_abstains", lambda *_: True)
  assert main(["--mode=cascade", f"--models={folder}", "--prompt=1+1="]) == 0
  assert json.loads(capsys.readouterr().out)["model"] == "penalty_0"


@pytest.fixture
def scripted(config, tmp_path, monkeypatch, no_pictures):
  """Models named `C_W` are right and wrong at those rates; `C_W-C_W` has two kinds of prompt."""
  asked = []

  def sampler(self, stream):
    random, nothing = np.random.default_rng(stream), np.zeros(0, int)
    kinds = [tuple(map(float, kind.split("_"))) for kind in self.name.split("-")]

    def respond(example):
      asked.append(self.name)
      correct, wrong = kinds[int(example.prompt) % len(kinds)]
      draw = random.random()
      text = "1" if draw < correct else "2" if draw < correct + wrong else "I don't know"
      return Episode(example, (), nothing, nothing, nothing, text)

    return lambda examples, count: [[respond(e) for _ in range(count)] for e in examples]

  def create(self, config, name, label):
    self.name, self.label, self.sampling = name, label, config.rollout
    self._run = type("Run", (), {"params": {}})

  monkeypatch.setattr(cascade_models.SavedModel, "__init__", create)
  monkeypatch.setattr(cascade_models.SavedModel, "fitting", lambda self, name, examples: examples)
  monkeypatch.setattr(cascade_models.SavedModel, "sampler", sampler)
  rows = [{"question": str(number), "answer": "1"} for number in range(2000)]
  config.data.eval = write_rows(tmp_path / "many.jsonl", rows)
  config.reward.checker = "integer"
  return asked


def rates(point):
  return pytest.approx([point[name] for name in cascades.CascadeRates._fields], rel=0.03, abs=0.03)


def test_a_cascade_asks_only_what_is_left(config, tmp_path, scripted):
  models = ["0.6_0.01", "0.7_0.05", "0.8_0.2"]
  ((curve,),) = rl_lm.cascade(config, tmp_path, models, method="cascade").sets.values()
  assert rates(curve.points[3]) == [0.951, 0.049, 0, 1.4875]
  assert rates(curve.points[2]) == list(cascades.cascade([0.6, 0.7], [0.01, 0.05]))
  assert len(scripted) == round(2000 * curve.points[3]["queries"])
  assert scripted.count(models[1]) == round(2000 * curve.points[1]["abstain"])
  lines = read_lines(tmp_path / "cascade.jsonl")
  assert all(line["model"] == models[line["queries"] - 1] for line in lines)


def test_self_cascade_and_vote(config, tmp_path, scripted):
  ((again, vote),) = rl_lm.cascade(config, tmp_path, "0.9_0.02-0.1_0.05", 3).sets.values()
  assert list(again.points) == list(vote.points) == [1, 2, 3]
  for budget, point in again.points.items():
    assert rates(point) == list(cascades.self_cascade([0.9, 0.1], [0.02, 0.05], budget))
  # Of three, an outcome wins with p**3 + 3 p**2 (1 - p), or as the first of three different ones.
  assert rates(vote.points[3]) == [0.5057, 0.0099, 0.4844, 3]


def test_sets_are_apart_and_earlier_results_are_kept(config, tmp_path, scripted):
  right, wrong = (
    write_rows(tmp_path / f"{gold}.jsonl", [{"question": "0", "answer": gold}]) for gold in "12"
  )
  config.data.eval = f"right={right},wrong={wrong}"
  found = rl_lm.cascade(config, tmp_path, ["0_0", "1_0"], method="cascade")
  assert [curves[0].points[2]["correct"] for curves in found.sets.values()] == [1, 0]
  first = (tmp_path / "cascade.json").read_bytes()
  for _ in range(2):
    rl_lm.cascade(config, tmp_path, "1_0", method="cascade")
  assert [path.read_bytes() for path in tmp_path.glob("*replaced*/cascade.json")] == [first]


def test_answers_need_no_gold(config, tmp_path, scripted):
  config.data.eval = write_rows(tmp_path / "own.jsonl", [{"question": "0"}, {"question": "1"}])
  assert rl_lm.ask(config, ["1_0-0_0", "0_0"]) == [
    ("0", "1", "1", False, "1_0-0_0", 1),
    ("1", "I don't know", None, True, "0_0", 2),
  ]
  assert rl_lm.ask(config, "0_1", ["5"], 3, "vote") == [("5", "2", "2", False, "0_1", 3)]


@pytest.mark.parametrize(
  ("models", "options", "message"),
  [
    ([], {}, "Name each model"),
    (["0_0"], {"budget": 0}, "whole number from 1"),
    (["0_0"], {"method": "votes"}, "Did you mean 'vote'"),
    (["0_0"], {"method": "cascade", "budget": 2}, "has no budget"),
    (["0_0", "1_0"], {"method": "vote"}, "one model"),
  ],
)
def test_mistakes_come_before_any_query(config, scripted, models, options, message):
  with pytest.raises(UserError, match=message):
    rl_lm.ask(config, models, "1", **options)
  assert not scripted
