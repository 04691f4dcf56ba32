import dataclasses
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import rl_lm
from rl_lm.commands import datasets
from rl_lm.config import changed
from rl_lm.data.packing import pack
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.objectives.advantages import grpo
from rl_lm.recipes.gr2 import responses, traces
from rl_lm.recipes.gr2.catalog import History
from rl_lm.recipes.gr2.lists import RankedLists
from rl_lm.recipes.gr2.mid_training import lessons
from rl_lm.recipes.gr2.retriever import CoOccurrence
from rl_lm.recipes.gr2.reward import RankGain, RankingFigures
from rl_lm.recipes.gr2.scripted import ShopTeacher
from rl_lm.recipes.gr2.teacher import Answer, Question, Teacher, with_citations
from rl_lm.rewards.judges import Failure, Reply
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.types import Example, Outcome, TokenStats
from tests.commands.conftest import read_lines, write_rows
from tests.helpers import episode, tiny_card


def answered(text, pre, count=10):
  fields = {"candidates": list(range(count)), "incoming_rank": pre}
  return dataclasses.replace(episode([0], [0]), example=Example("", "", "", fields), text=text)


def moved(pre, post):
  order = [number for number in range(1, 11) if number != pre]
  order.insert(post - 1, pre)
  return answered(responses.written("why", order), pre)


def totals(episodes, **options):
  return [score.total for score in RankGain(**options)(episodes)]


def test_the_bonus_needs_the_target_to_rise():
  group = [moved(4, post) for post in (1, 4, 7, 3)]
  assert totals(group) == [0.4, 0, -0.3, 0.2]
  assert totals(group, conditional=False) == [0.4, 0.1, -0.2, 0.2]
  by_population = grpo(np.array(totals(group))) * math.sqrt(4 / 3)
  np.testing.assert_allclose(by_population, [1.2568, -0.29, -1.4501, 0.4834], atol=1e-4)
  assert [score.parts["copied"] for score in RankGain()(group)] == [0, 1, 0, 0]
  assert totals([moved(1, 1), moved(1, 2), moved(1, 3)]) == [0.1, 0, -0.1]


def test_a_repaired_list_counts_but_earns_no_bonus():
  scores = RankGain()([answered('{"reason":"","ranking":[4]}', 4), answered("No idea.", 1)])
  assert [(s.total, s.outcome) for s in scores] == [
    (0.3, Outcome.MALFORMED),
    (0, Outcome.MALFORMED),
  ]


@pytest.mark.parametrize(
  ("text", "order", "well_formed"),
  [
    ('<think>\n</think> {"ranking": [3, 1, 2], "reason": "[1]"}\n', [3, 1, 2], True),
    ('{"reason":"","ranking":[3,3,9,0,"2",2]}', [3, 2, 1], False),
    ('{"reason":"","ranking":[true,2,3]}', [2, 3, 1], False),
    ('{"reason":"","ranking":[2,1,3,3]}', [2, 1, 3], False),
    ('{"ranking":[2,1,3]}', [2, 1, 3], False),
    ('{"reason":"2","ranking":[<a_2>3,', [3, 1, 2], False),
    ("[" * 100_000, [1, 2, 3], False),
  ],
  ids=range(7),
)
def test_reading_a_response(text, order, well_formed):
  assert responses.read(text, 3) == (order, well_formed)


def test_figures():
  group = [moved(1, 3), moved(7, 1), moved(6, 6), answered("?", 3)]
  assert RankingFigures(depths=(1, 5))([group], None) == {
    **{"copied": 0.25, "unchanged": 0.5, "recall@1": 0.25, "recall@5": 0.75, "ndcg@5": 0.5},
    **{"incoming/recall@1": 0.25, "incoming/recall@5": 0.5, "incoming/ndcg@5": 0.375},
  }


def test_the_retriever_leaves_the_users_own_histories_out():
  retrieve = CoOccurrence([History("u", (0, 1, 2)), History("v", (3, 0, 4)), History("w", (5,))], 7)
  # After 0: 1 and 4 have 1/2, 2 and 3 have 1/4. Of the rest, 0 is the most popular.
  assert retrieve(History("new", (0,)), 7) == [1, 4, 2, 3, 0, 5, 6]
  # After 0 and 3: 4 has 1/4 + 1/4, 0 has 1/2 and is more popular, and 1 has 1/4.
  assert retrieve(History("new", (0, 3)), 3) == [0, 4, 1]
  assert retrieve(History("u", (0,)), 4) == [4, 3, 0, 5]


@pytest.fixture
def shop(tmp_path):
  """A user's own files: five items, and a log in which all choose them in order."""
  items = [{"id": n, "title": f"pen {n} <|end|> &lt;a_1&gt;"} for n in range(5)]
  log = [{"user": user, "item": n} for user in "uv" for n in range(4)] + [{"user": "u", "item": 4}]
  return changed(
    rl_lm.load_config("gr2:tiny"),
    {
      "ranked_lists": {"catalog": write_rows(tmp_path / "items.jsonl", items), "candidates": 2},
      "ranked_lists.title_characters": 40,
      "data": {"train": write_rows(tmp_path / "log.jsonl", log), "eval": ""},
    },
  )


def test_lists_come_from_a_log_or_bring_their_candidates(shop, tmp_path):
  found = datasets.read_source(shop, shop.data.train, "train", None)
  assert [e.fields["history"] for e in found] == [["0"], ["0", "1"], ["1", "2"]] * 2  # Not item 4.
  assert {e.prompt for e in RankedLists.of(shop).at_every_position()} == {e.prompt for e in found}
  rows = [{"history": [3], "item": 0, "candidates": "4 0 1"}, {"history": 3, "candidates": [2, 1]}]
  graded, bare = datasets.read_source(shop, write_rows(tmp_path / "own.jsonl", rows), "test", None)
  assert (graded.answer, bare.answer) == ("2", None)
  prompt = RankedLists.of(shop).with_ids(bare, "ABCDE").prompt
  assert prompt == "D pen 3 {0}\n1. C pen 2 {0}\n2. B pen 1 {0}\n".format("< |end|> < a_1>")


def test_a_fault_in_a_log_names_its_line(shop, tmp_path):
  path = write_rows(tmp_path / "test.jsonl", [{"user": "u", "item": n} for n in (0, 1, 9)])
  with pytest.raises(UserError, match=r"test.jsonl:3: .*: the item 9 is not in the catalogue"):
    datasets.read_source(shop, path, "test", None)


def test_lessons_take_turns_and_describe_every_item(shop):
  shown = lessons(RankedLists.of(shop), "ABCDE", ["Some <|end|> text."], 20, seed=0)
  assert {(e.prompt, e.answer) for e in shown[0::4]} <= {
    (f"{before} Next item:", item)
    for before, item in [("A", "B"), ["AB", "C"], ("BC", "D"), ("CD", "E")]
  }
  assert sorted((e.prompt[9], e.answer[4]) for e in shown[1::4]) == list(
    zip("ABCDE", "01234", strict=True)
  )
  assert all(not e.prompt and ", then " in e.answer for e in shown[2::4])
  assert {(e.prompt, e.answer) for e in shown[3::4]} == {("", "Some < |end|> text.")}


class Scripted:
  def __init__(self, *replies):
    self.replies, self.asked = list(replies), []

  def generate(self, prompts, *, seeds, **_):
    self.asked += zip(prompts, seeds, strict=True)
    return [self.replies.pop(0) for _ in prompts]

  def probabilities(self, prompts, verdicts):
    assert verdicts == ["1", "2", "3"] and prompts[0][1]["content"] == "Ink fits."
    return [np.array(self.replies.pop(0))]


def ask(judge, told):
  return Teacher(judge, 3, 0.7, 8, "Mind brands.")([Question(["pen"], "xyz", 2, told, (0,))])[0]


def test_rejection_asks_again_until_the_target_is_first_and_never_tells_it():
  replies = "A. Ranking: 1, 2", "B. **Ranking:** 1. [C2] 4 pack", "never asked"
  judge = Scripted(*map(Reply, replies))
  assert ask(judge, told=False) == Answer(2, "B.", [2, 1, 3])
  (first, seed), (second, other_seed) = judge.asked
  assert first == second and seed != other_seed
  assert "Mind brands." in first[0]["content"] and "chose" not in first[0]["content"]
  assert ask(Scripted(*[Reply("A. Ranking: 3")] * 3), False) == Answer(3, dropped="never_right")


def test_a_teacher_that_gives_no_ranking_is_asked_for_it_unless_it_was_told():
  cut = Reply("Ink fits. And th", truncated=True)
  assert ask(Scripted(cut, [1, 0, 0], cut, [0, 1, 0]), False) == Answer(2, "Ink fits.", [2, 1, 3])
  assert ask(judge := Scripted(cut), told=True) == Answer(1, "Ink fits.", [2, 1, 3])
  assert "The user chose [C2]" in judge.asked[0][0][0]["content"]
  assert ask(Scripted(Failure("down")), True) == Answer(1, dropped="failed", cause="down")


def test_only_citations_become_tokens():
  cited = with_citations("[H1] [C9] <a_2> <|end|>", {"[H1]": "<a_1>"})
  assert cited == "<a_1> [ C9] < a_2> < |end|>"


def test_the_rationale_weighs_less_than_the_ranking():
  trace = responses.written('é"ranking"', [1])
  shown = traces.weighted_demonstration(
    Example("", "x", trace), PromptEncoder(tiny_card().tokenizer)
  )
  # {"reason":"é\"ranking\"", has 26 bytes. "ranking":[1]} has 14, and the end is one more.
  assert shown.columns["in_reason"].tolist() == [True] * 26 + [False] * 15
  ((batch, _),) = pack([shown], [1 / 41], 128)
  logprob = np.where(batch.columns["in_reason"], -2.0, -1.0)
  loss, _ = traces.trace_objective(reason_weight=0.25).loss(TokenStats(logprob, logprob), batch, {})
  assert loss == pytest.approx((0.25 * 2 * 26 + 15) / 41)


class Flaky(ShopTeacher):
  calls_left = math.inf

  def generate(self, prompts, **options):
    Flaky.calls_left -= 1
    return (
      super().generate(prompts, **options)
      if Flaky.calls_left >= 0
      else [Failure("down")] * len(prompts)
    )


def test_a_run_that_stops_in_each_stage_ends_as_an_unbroken_one(tmp_path, monkeypatch, capsys):
  keys = {"teacher.factory": f"{__name__}:Flaky", "mesh.data": 1, "gr2.targeted_share": 1.0}
  keys |= {"supervised.steps": 2, "gr2.mid_steps": 2, "dynamic_sampling.rounds": 1, "rl.steps": 1}
  keys |= {
    "data.task.train_examples": 100,
    "reward.name": "rank_gain, tests.commands.conftest:varied",
  }
  config = changed(rl_lm.load_config("gr2:tiny"), keys | {"difficulty_filter.high": 99.0})
  monkeypatch.setattr(traces, "PART_SIZE", 16)  # That makes two parts.
  whole, broken = tmp_path / "whole", tmp_path / "broken"
  results = rl_lm.train(config, whole)
  assert read_lines(whole / "metrics.jsonl")[0]["grad_norm"] > 0

  monkeypatch.setattr(Flaky, "calls_left", 1)
  with pytest.raises(UserError, match="The teacher failed"):
    rl_lm.train(config, broken)
  Flaky.calls_left = 1  # The first part is kept, and so are the IDs.
  monkeypatch.delattr("rl_lm.recipes.gr2.semantic_ids.make_ids")
  for stop in ("mid_training.train_supervised", "recipe.train_supervised", "recipe.train_rl"):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
      patch.setattr(f"rl_lm.recipes.gr2.{stop}", lambda *_: 1 / 0)
      rl_lm.train(config, broken)
    if stop == "mid_training.train_supervised":
      assert Flaky.calls_left == 0
  assert rl_lm.train(config, broken) == results
  for name in ("hf/model.safetensors", "traces/traces.jsonl"):
    assert (broken / name).read_bytes() == (whole / name).read_bytes()

  # Training, evaluation and the traces all have the run's IDs, and not the numbering.
  ids = json.loads((whole / "semantic_ids.json").read_text())["ids"]
  (first, *_) = datasets.read_source(config, config.data.eval, "test", None)
  expected = "<sid_begin><a_{}><b_{}><c_{}><sid_end>\n".format(*ids[first.fields["history"][0]])
  tested = json.loads((whole / "evaluations/test-1.json").read_text())["samples"]["test"]
  assert tested[0][0]["prompt"].startswith(expected) and not first.prompt.startswith(expected)
  known = {"<a_{}><b_{}><c_{}>".format(*codes) for codes in ids.values()}
  texts = [line["prompt"] for line in read_lines(whole / "samples.jsonl")]
  texts += [line["prompt"] + line["trace"] for line in read_lines(whole / "traces/traces.jsonl")]
  assert {part[:15] for text in texts for part in text.split("<sid_begin>")[1:]} <= known

  shutil.move(whole / "semantic_ids.json", tmp_path)
  with pytest.raises(UserError, match="training has begun on its IDs"):
    rl_lm.train(config, whole)
  (tmp_path / "config.json").write_text(json.dumps(config.to_dict()))
  flags = [f"--config={tmp_path}/config.json", f"--workdir={whole}", "--mode=eval"]
  assert main(flags) == 2 and "Set semantic_ids.file" in capsys.readouterr().err
  assert main([*flags, f"--config.semantic_ids.file={tmp_path}/semantic_ids.json"]) == 0
  assert json.loads(Path(whole, "eval.json").read_text())["after"] == results["after"]


@pytest.mark.parametrize(
  ("keys", "message"),
  [
    ({"ranked_lists.catalog": ""}, "No catalogue is named"),
    ({"ranked_lists.candidates": 6}, "above the 5 items"),
    ({"gr2.targeted_share": 2.0}, "gr2.targeted_share is 2.0, but must be from 0 to 1"),
    ({"rank_gain.format_bonus": -1.0}, "from 0 to 1"),
    ({"model.lora.rank": 2}, "LoRA freezes"),
    ({"model.new_tokens": ""}, "lacks the tokens"),
    ({"eval.collector": ""}, "eval.collector=semantic_prompts"),
    (
      {"supervised.target_field": "user"},
      "log.jsonl:2: the trace must give a reason, then rank the 2",
    ),
    ({"teacher.factory": "", "teacher.model": ""}, "--config.teacher.model"),
  ],
)
def test_mistakes_are_refused_before_the_ids_are_made(shop, tmp_path, keys, message):
  with pytest.raises(UserError, match=message):
    rl_lm.train(changed(shop, keys), tmp_path / "run")
  assert not (tmp_path / "run/semantic_ids.json").exists()
