"""The ladder and the curation, with the real verifier."""

import json
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import rl_lm
from rl_lm.commands import datasets
from rl_lm.config import changed
from rl_lm.recipes.dafny import translation
from rl_lm.recipes.dafny.batches import Checker
from rl_lm.recipes.dafny.curation import DafnyPrograms
from rl_lm.recipes.dafny.reward import SpecificationRates, SpecificationReward
from rl_lm.rewards.judges import Reply
from rl_lm.tasks import generate
from rl_lm.types import Episode, Example, Outcome
from tests.helpers import needs_program

ABS = """method Abs(x: int) returns (y: int) ensures y >= 0 && (y == x || y == -x)
{ if x < 0 { y := -x; } else { y := x; } }"""
GAP = """method Gap(n: int, k: int) returns (out: int) requires n > 0 && k > n ensures out >= 0
{ out := k - n; }"""
CELL = """class Cell { var v: int
  method Bump(a: array<int>) modifies this ensures v > old(v) { v := v + 1; } }"""
LADDER = [
  (ABS, "ensures y == (if x < 0 then -x else x)", 1.0),
  (ABS, "ensures y >= 0", 0.6),  # Asserted inside the body, the reference would follow.
  (ABS, "requires x >= 0 ensures y == x", 0.6),
  (ABS, "ensures y > 0", 0.2),
  (ABS, "ensures y >=", 0.01),
  (ABS, "ensures y y", 0.01),
  (ABS, "ensures z > 0", 0.01),
  (ABS, "requires x < x ensures y == 7", 0.0),
  (ABS, "ensures y == y", 0.0),
  (ABS, "", 0.0),
  (ABS, "requires forall k: int :: [k] != [k] ensures [y] == [7]", 0.0),
  (f"{ABS} method Use() {{ var y := Abs(1); }}", "requires x < x ensures y == 7", 0.0),
  (GAP, "requires n >= 0 && k >= 0 ensures out == k - n", 1.0),
  (CELL, "modifies this`v ensures v == old(v) + 1", 1.0),
  (CELL, "modifies this, a ensures v == old(v) + 1", 0.6),
]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
  needs_program("dafny")
  keys = {"dafny_programs.form": "slots", "verifier.workers": 1, "eval.samples": 8}
  cache = str(tmp_path_factory.mktemp("dafny"))
  return changed(rl_lm.load_config("dafny"), keys | {"verifier.cache": cache, "eval.pass_at": (4,)})


def response(config, program, text):
  row = DafnyPrograms(form="slots", config=config)({"program": program})
  example = Example("row:1", row["prompt"], row["answer"], row)
  return Episode.given(example, (), [0], f"1: {text}")


def test_the_ladder_its_batches_and_its_cache(config, monkeypatch):
  reward, batches, check = SpecificationReward(config=config), [], Checker.__call__
  monkeypatch.setattr(Checker, "__call__", lambda s, some: batches.append(some) or check(s, some))
  episodes = [response(config, program, text) for program, text, _ in LADDER]
  scores = reward(episodes + episodes[:2])[:-2]
  assert [score.total for score in scores] == pytest.approx([total for *_, total in LADDER])
  assert [s.outcome == Outcome.CORRECT for s in scores] == [total == 1 for *_, total in LADDER]
  assert [len(batch) for batch in batches] == [len(LADDER) - 2]

  reward._verifier._reports.clear()  # The disk has them still.
  control = SpecificationReward(verification=0.8, strength=0.0, config=config)
  with ThreadPoolExecutor(4) as pool:
    totals = [found[0].total for found in pool.map(control, ([e] for e in episodes[:5]))]
  assert totals == pytest.approx([1, 1, 1, 0.2, 0.01]) and len(batches) == 1

  group = [types.SimpleNamespace(score=score) for score in scores[1:9]]
  assert SpecificationRates(config=config)([group], None) == pytest.approx(
    {"valid": 3 / 8, "verified": 2 / 8, "strong": 0, "refused": 2 / 8, "verified@4": 11 / 14}
  )


def test_curation_translates_repairs_and_keeps_what_verifies(config, tmp_path, monkeypatch, caplog):
  wrong, asked = ABS.replace("y := -x", "y := x"), []

  def generate_replies(chats, **_):
    asked.extend(texts := [chat[0]["content"] for chat in chats])
    mended = ["def abs" in text and "<messages>\nError" in text for text in texts]
    return [Reply(f"```dafny\n{ABS if is_mended else wrong}\n```") for is_mended in mended]

  judge = types.SimpleNamespace(generate=generate_replies)
  monkeypatch.setattr(translation, "teacher_in", lambda *_: judge)
  chains = generate("dafny_chains", "test", 1, levels=[3])
  rows = [
    *({"python": "def abs(x): ..."}, {"python": "def hopeless(): ..."}, {"ground_truth": wrong}),
    {"ground_truth": GAP.replace("k > n", "n < 0")},
    {"ground_truth": GAP.replace("out :=", "assume false; out :=")},
    {"ground_truth": GAP.replace("out :=", "forall i: int ensures k - n > 0; out :=")},
    {"program": chains[0].answer},
  ]
  (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
  config = changed(config, {"dafny_programs.rounds": 1})
  for _ in range(2):
    kept = datasets.read_source(config, str(path), "train", None)
    assert [example.id for example in kept] == ["rows.jsonl:1", "rows.jsonl:7"]
    assert len(asked) == 2 * (3 + 1)  # Three requests each, and then a repair.
  assert kept[0].answer == "1: ensures y >= 0 && (y == x || y == -x)"
  assert "ensures" not in kept[0].prompt
  for reason in ("no translation", "does not verify", "nothing meets", "an assumption"):
    assert reason in caplog.text
