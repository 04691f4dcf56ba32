"""Visits, their rewards and their oracle."""

import copy
import dataclasses
import itertools
import json
import shutil

import numpy as np
import pytest

import rl_lm
from rl_lm.commands import datasets, resolve
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.recipes.gr2.catalog import Catalog, History, Item
from rl_lm.recipes.gr2.semantic_ids import IdTokens
from rl_lm.recipes.sequential_rec.environment import SimulatedUser
from rl_lm.recipes.sequential_rec.logs import Logs
from rl_lm.recipes.sequential_rec.oracle import VisitFigures, solve
from rl_lm.recipes.sequential_rec.reward import TurnReturns
from rl_lm.recipes.sequential_rec.users import LoggedUser
from rl_lm.recipes.sequential_rec.visit import Rules, Visit, read_list
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.conversation import Budget, demonstration
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling import SamplingParams
from rl_lm.types import Example, Score
from tests.commands.conftest import assert_trained, read_lines, write_rows
from tests.helpers import episode
from tests.rollout.test_conversation import Scripted, chat_tokenizer

CATALOG = Catalog(Item(name, name) for name in "abcd")
LOGS = Logs(CATALOG, [History("u", (0, 1)), History("v", (0, 1, 2)), History("w", (0, 2))])
LOGGED = {"prompt": "?", "history": ["a"], "candidates": ["b", "c", "d"]}
LOGGED["logged"] = LOGS.describe("new", [0], [1, 2, 3])
BAIT = {"prompt": "?", "history": [], "candidates": ["A", "a", "z"], "demonstration": ""}


def configured(name="sequential_rec", **changes):
  return changed(rl_lm.load_config(name), changes)


def bait(steps=10, **changes):
  return configured("sequential_rec:tiny", rollout={"max_turns": steps}, **changes)


def test_the_oracle_of_bait_and_a_good_item():
  best, myopic, random = solve(Rules(bait()), BAIT, 99)
  good_steps = (1 - 0.95**10) / 0.05
  assert best == pytest.approx([4.2017, good_steps], abs=1e-4)  # Bait on the last step only.
  assert myopic == pytest.approx([1.5984, 1.998], abs=1e-4)
  steps = (1 - (2.2 / 3) ** 10) / (0.8 / 3)
  assert random == pytest.approx([1.4 / 3 * steps, steps])
  only_good = solve(Rules(bait()), BAIT | {"candidates": ["a"]}, 99)
  assert only_good[:, 0] == pytest.approx([4.0126] * 3, abs=1e-4)


def test_the_oracle_of_a_user_with_a_memory_is_the_best_of_every_path():
  lists = [own for n in range(3) for own in itertools.permutations("bcd", n)]

  def worth(clicked, shown, left):
    clicks, leaves = LoggedUser()(LOGGED, clicked, shown)
    paths = zip([*clicks, 1 - sum(clicks)], leaves, [*zip(shown), ()], strict=True)
    if left == 1:
      return sum(clicks)
    return sum(clicks) + sum(
      chance * (1 - leaving) * max(worth(clicked + click, own, left - 1) for own in lists)
      for chance, leaving, click in paths
    )

  best, myopic, random = solve(Rules(configured(rollout={"max_turns": 3})), LOGGED, 99)[:, 0]
  assert best == pytest.approx(max(worth((), own, 3) for own in lists))
  assert best > myopic > random


def test_simulated_visits_earn_what_the_oracle_says():
  rules, draw = Rules(configured()), np.random.default_rng(0)
  earned = []
  for number in range(3000):
    visit = Visit(rules, LOGGED, (0, Stream.EVALUATION, number))
    steps = visit.play("{} {}".format(*draw.permutation(3) + 1) for _ in range(9))
    earned.append((len(visit.clicked), len(steps)))
  assert np.mean(earned, axis=0) == pytest.approx(solve(rules, LOGGED, 99)[2], rel=0.04)
  assert np.max(earned, axis=0).tolist() == [3, 5]  # No item is clicked twice.


def test_only_a_training_group_shares_its_luck():
  rules = Rules(bait())

  def fates(seeds):
    return len({tuple(Visit(rules, BAIT, seed).play("2" * 10)) for seed in seeds})

  assert fates((0, Stream.TRAINING, 5, 1, sample) for sample in range(8)) == 1
  assert fates((0, Stream.TRAINING, step, 1, 0) for step in range(8)) > 4
  assert fates((0, Stream.EVALUATION, 5, 1, sample) for sample in range(8)) > 4


def test_the_logged_user_by_hand():
  logged = LOGGED["logged"]
  assert logged["after_history"] == pytest.approx({"b": 5 / 8, "c": 5 / 8, "d": 1 / 8})
  assert (logged["after"]["b"]["c"], logged["usual_score"]) == pytest.approx((4 / 7, 11 / 24))
  clicks, leaves = LoggedUser()(LOGGED, (), ("b", "d"))
  assert clicks == pytest.approx([15 / 26, 11 / 26 * 3 / 14])
  assert leaves == pytest.approx([22 / 49, 3 / 7, 3 / 7])
  clicks, leaves = LoggedUser()(LOGGED, ("b",), ("b", "c"))
  assert (clicks, leaves[1]) == (pytest.approx([0, 201 / 355]), pytest.approx(29 / 49))


def test_a_visitors_own_logs_are_left_out():
  logged = LOGS.describe("u", [0], [1])
  assert (logged["after_history"]["b"], logged["leaving"]["b"]) == pytest.approx((1 / 2, 5 / 14))
  logs = Logs(CATALOG, [History("u", (0, 1)), History("v", (0, 2))])
  assert [logs.candidates(user, [0], 1) for user in "uv"] == [[2], [1]]
  assert sorted(logs.candidates("u", [0], 9)) == [1, 2, 3]


@pytest.mark.parametrize(
  ("text", "shown", "well_formed"),
  [
    ("3 1", "ca", True),
    (" 3, 1\n", "ca", True),
    ("3 3 7 1 2", "ca", False),
    ("Item 2.", "b", False),
    ("31 0", "", False),
    ("9" * 5000, "", False),
    ("<sid_begin><a_3><b_1><sid_end> 2", "b", False),
  ],
  ids=range(7),
)
def test_reading_a_list(text, shown, well_formed):
  assert read_list(text, "abc", 2) == (tuple(shown), well_formed)


def clicking(clicks):
  """Each turn has two tokens of the policy's, and a reply of one."""
  per_token = np.ravel([[0.0, click, 0] for click in clicks])
  per_token[-2] -= sum(clicks)
  return dataclasses.replace(
    episode([1], [0] * len(per_token)),
    chosen=np.tile([True, True, False], len(clicks)),
    turns=np.repeat(range(len(clicks)), 3),
    score=Score(float(sum(clicks)), per_token=per_token),
  )


@pytest.mark.parametrize(
  ("discount", "twelfths"),
  [
    (1.0, [[8, 4, 8], [-4], [-4, 4]]),
    (0.5, [[4, 0, 8], [1], [-5, 6]]),
    (0.0, [[4, -4, 8], [4], [-8, 8]]),
  ],
)
def test_turn_returns_by_hand(discount, twelfths):
  group = [clicking(clicks) for clicks in ([1, 0, 1], [1], [0, 1])]
  failed = dataclasses.replace(clicking([1] * 4), score=Score(None))
  (*found, unscored), equal = TurnReturns(discount)([[*group, failed], [group[0]] * 3])
  for own, expected in zip(found, twelfths, strict=True):
    np.testing.assert_allclose(12 * own, np.outer(expected, [1, 1, 0]).ravel(), atol=1e-9)
  assert not unscored.any() and not np.any(equal)


class Scoring(Scripted):
  def score(self, reward, groups, count):
    return [
      [dataclasses.replace(e, score=s) for e, s in zip(group, reward(group), strict=True)]
      for group in groups
    ]


def visited(config, examples, turns, limit=400):
  tokenizer = chat_tokenizer()
  collect = GroupCollector(
    PromptEncoder(tokenizer),
    SamplingParams(limit, stop_ids=tokenizer.stop_ids),
    1,
    resolve.reward_of(config),
    SimulatedUser(config=config),
    budget=Budget(config.rollout.max_turns),
  )
  return collect(examples, Scoring(tokenizer, turns))


def test_the_reward_counts_the_clicks_that_the_policy_was_told_of_and_the_last():
  groups = visited(bait(4), [Example("a:1", "?", None, BAIT)] * 40, "2222")
  last_clicks = []
  for (own,) in groups:
    told = [message["content"] == "+" for message in own.messages[1::2]]
    rewards = own.score.per_token.copy()
    rewards[-1] += own.score.total
    *earlier, last = rewards[own.chosen].reshape(-1, 2).tolist()
    assert earlier == [[0, click] for click in told] and not rewards[~own.chosen].any()
    assert own.score.parts == {"clicks": sum(told) + last[1], "steps": len(told) + 1} | {
      "well_formed": 1
    }
    last_clicks += [last[1]] * (len(told) == 3)
  assert set(last_clicks) == {0, 1} and len(last_clicks) < len(groups)


def gives_all(row, clicked, shown):
  return [float(not place) for place in range(len(shown))], [0.0] * (len(shown) + 1)


def test_a_users_own_model_and_the_figures(caplog):
  config = configured(visit={"user": f"{__name__}:gives_all"}, rollout={"max_turns": 4})
  groups = visited(config, [Example("a:1", "?", None, BAIT)], ["3 1", "none", "2", "1 2"])
  replies = [message["content"] for message in groups[0][0].messages[1::2]]
  assert replies == [
    *("Clicked 3. Lists left: 3.", "No click. Lists left: 2.", "Clicked 2. Lists left: 1.")
  ]
  own = {"clicks_per_visit": 3, "clicks_per_step": 3 / 4}
  figures = VisitFigures(config=config)(groups, None)
  assert len(figures) == 8 and own.items() <= figures.items()
  assert (figures["best/clicks_per_visit"], figures["random/clicks_per_step"]) == (4, 1)
  assert VisitFigures(config=config, oracle_calls=0)(groups, None) == own and not caplog.text
  # With no state_of there are 1 + 3 + 9 + 27 states, of 10 lists each.
  assert VisitFigures(config=config, oracle_calls=399)(groups, None) == own
  assert "too large to solve" in caplog.text

  ((cut,),) = visited(config, [Example("a:1", "?", None, BAIT)], ["3 1", "2 1"], limit=20)
  assert cut.truncated and cut.score.total == 1


@pytest.fixture
def files(tmp_path):
  """Keys for a log of events, in which user n chose items n, n + 1 and n + 2 in that order."""
  titles = ["{candidates} <|end|>", *(f"Pen {n}" for n in range(1, 12))]
  items = write_rows(
    tmp_path / "items.jsonl", [{"id": n, "title": x} for n, x in enumerate(titles)]
  )
  events = [f"user{n},{n + time},{time}" for time in (2, 0, 1) for n in range(10)]
  (log := tmp_path / "log.csv").write_text("\n".join(["user_id,item_id,timestamp", *events]))
  return {"visit.catalog": items, "data.train": str(log), "visit.history": 2}


def read(keys, source=None):
  config = configured(**keys)
  return datasets.read_source(config, source or config.data.train, "train", None)


def test_a_log_becomes_visits(files):
  examples = read(files)
  assert [examples[n].fields["history"] for n in (0, 10, 20)] == [["1", "2"], ["0"], ["0", "1"]]
  for example in examples:
    row = example.fields
    assert len({*row["candidates"]} - {*row["history"]}) == len(row["candidates"]) == 6
  first = examples[10]
  listed = [f"{n}. Pen {item}" for n, item in enumerate(first.fields["candidates"], 1)]
  opening = "The user has chosen:\n{candidates} < |end|>\n\nCandidates:"
  assert first.prompt == "\n".join([opening, *listed])
  train, test = (
    {example.fields["user_id"] for example in read(files, f"{files['data.train']}@{split}")}
    for split in ("train", "test")
  )
  assert train and test and not train & test


def test_a_demonstration_lasts_as_long_as_its_user_stays(files):
  config, encode = configured(**files), PromptEncoder(chat_tokenizer())
  user, lengths = SimulatedUser(config=config), set()
  for example in datasets.read_source(config, config.data.train, "train", None, "demonstration"):
    turns = example.answer.split("\n")
    assert all(read_list(turn, example.fields["candidates"], 2)[1] for turn in turns)
    assert user(example, turns) is None
    shown = demonstration(example, encode, user)
    assert {*shown.turns[~shown.chosen]} == {*range(len(turns) - 1)}
    lengths.add(len(turns))
  assert {1, 5} < lengths


def test_own_candidates_and_semantic_ids(files, tmp_path):
  (ids := tmp_path / "ids.json").write_text(json.dumps({"ids": {n: [n, 0] for n in range(12)}}))
  rows = write_rows(tmp_path / "rows.jsonl", [{"history": [5], "candidates": [7, 3, 7]}])
  keys = {"semantic_ids": {"file": str(ids), "levels": 2}, "visit.prompt": "{history}|{candidates}"}
  (example,) = read(files | keys, rows)
  five, seven, three = (f"<sid_begin><a_{n}><b_0><sid_end>" for n in (5, 7, 3))
  assert example.prompt == f"{five}|1. {seven}\n2. {three}"


def test_semantic_ids_need_their_tokens():
  ids = {"file": "ids.json", "levels": 2, "codes": 2}
  user, encode = SimulatedUser(config=configured(semantic_ids=ids)), PromptEncoder(chat_tokenizer())
  SimulatedUser(config=configured()).check_model(encode, None)
  with pytest.raises(UserError, match="no token <a_0>"):
    user.check_model(encode, None)
  encode = copy.deepcopy(encode)
  encode.tokenizer.backend.add_tokens(IdTokens(config=configured(semantic_ids=ids)))
  user.check_model(encode, None)


def too_sure(row, clicked, shown):
  return [1.5] * len(shown), [0] * (len(shown) + 1)


def short(row, clicked, shown):
  return [0.1] * len(shown), [0.1] * len(shown)


@pytest.mark.parametrize(
  ("changes", "message"),
  [
    ({"visit.catalog": ""}, "No catalogue is named"),
    ({"visit.slate": 0}, "visit.slate is 0"),
    ({"visit.prompt": "{history}"}, r"must have \{candidates\}"),
    ({"visit.clicked": "{numbr}"}, "Did you mean 'number'"),
    ({"visit.user": "loged"}, "Did you mean 'logged'"),
    ({"visit.user": "bait"}, "only the items of task:bait"),
    ({"visit.user": f"{__name__}:clicking"}, r"a function of \(row, clicked, shown\)"),
    ({"visit.user": f"{__name__}:too_sure"}, "add up to at most 1"),
    ({"visit.user": f"{__name__}:short"}, "and 2 chances of leaving"),
    ({"rollout.max_turns": 0}, "most lists in a visit"),
    ({"turn_returns.discount": 1.5}, "from 0 to 1"),
    ({"data.eval": "odd.csv"}, "odd.csv:3: .*the item '99' is not in the catalogue"),
    ({"data.train": "task:bait", "visit.catalog": ""}, "the files of data.train"),
    (
      {"data": {"train": "task:bait", "row_function": ""}, "supervised.steps": 0},
      "is not a visit",
    ),
  ],
)
def test_mistakes_show_before_any_model(changes, message, files, tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr("rl_lm.commands.models.open_model", lambda *_: pytest.fail("Opened."))
  (tmp_path / "odd.csv").write_text("user,item\nu,1\nu,99\n")
  with pytest.raises(UserError, match=message):
    rl_lm.train(changed(configured(**files), changes), "run")


@pytest.mark.parametrize("mode", ["eval", "sample"])
def test_a_workdirs_own_user_never_runs_unasked(mode, tmp_path, capsys):
  (tmp_path / "checkpoints").mkdir()
  (tmp_path / "checkpoints/run.json").write_text("{}")
  (tmp_path / "config.json").write_text(json.dumps(configured(visit={"user": "a.py:f"}).to_dict()))
  assert main([f"--workdir={tmp_path}", f"--mode={mode}"]) == 2
  assert "names code as visit.user" in capsys.readouterr().err


def test_the_tiny_config_trains_resumes_exactly_and_evaluates(tmp_path, quick_warm_starts):
  config = configured("sequential_rec:tiny", mesh={"data": 1}, checkpoint={"every": 1})
  after = rl_lm.train(config, whole := tmp_path / "whole")["after"]
  assert_trained(whole)
  lines = read_lines(whole / "metrics.jsonl")
  assert all(line["reward/steps"] == line["turns"] > 1 for line in lines)
  assert after["clicks_per_visit"] == after["reward"]
  assert after["best/clicks_per_visit"] == pytest.approx(0.5 + 0.95 * (0.5 + 0.95 * 0.8))

  resumed = shutil.copytree(whole, tmp_path / "resumed")
  for lost in ("checkpoints/rl/2", "hf", "evaluations"):
    shutil.rmtree(resumed / lost)
  rl_lm.train(config, resumed)
  for name in ("samples.jsonl", "hf/model.safetensors"):
    assert (resumed / name).read_bytes() == (whole / name).read_bytes()
  assert main(["--mode=eval", f"--workdir={resumed}"]) == 0
  assert json.loads((resumed / "eval.json").read_text())["after"] == after
