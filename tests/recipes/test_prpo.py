import collections
import dataclasses
import itertools
import json
import math
import types

import jax
import numpy as np
import pytest

import rl_lm
from rl_lm.checkpoints.warm_starts import describe_warm_start
from rl_lm.commands.plan.describe import describe_run
from rl_lm.config import changed
from rl_lm.data.tabular import TableRow, reordered
from rl_lm.errors import UserError
from rl_lm.main import main
from rl_lm.objectives.advantages import grpo
from rl_lm.recipes.prpo import ORDER, ColumnOrders, TwoLevelAdvantage, unseen_orders
from rl_lm.recipes.prpo.grading import TableAnswer, TableFigures
from rl_lm.recipes.prpo.orders import draw_orders
from rl_lm.rollout.wrappers import collector_metrics
from rl_lm.sampling import Sampler
from rl_lm.types import Example, Outcome, Score
from tests.commands.conftest import assert_trained, read_lines
from tests.helpers import episode

CONFIG = rl_lm.load_config("prpo")
LABELS = ("good", "very good", "<=50K", "1", "a: b", "Ab", "aB")


def row(answer="good", labels=LABELS, span=0.0, clauses="abcd"):
  kept = TableRow(list(clauses), "?", labels, span)
  return Example("t:1", kept.prompt, answer, {"table_row": kept._asdict()})


def said(example, text="", reward=0.0, **more):
  return dataclasses.replace(episode([1], [2, 3], reward), example=example, text=text, **more)


def advantages(*rows, alpha=0.1):
  groups = [
    [said(Example("", "", None, {ORDER: k}), reward=r) for k, own in enumerate(x) for r in own]
    for x in rows
  ]
  found = np.array(TwoLevelAdvantage(alpha=alpha)(groups)[0])
  assert (found[:, 0] == found[:, 1]).all()
  return found[:, 0]


@pytest.mark.parametrize(
  ("alpha", "expected"),
  [
    (1, [0, 0, 0, 1.1499, -0.4842, -0.6657]),
    (0, [0.6442, 0.6442, 0.6442, 0.6442, -1.1866, -1.3900]),
    (0.1, [0.5797, 0.5797, 0.5797, 0.6947, -1.1164, -1.3176]),
  ],
)
def test_the_worked_advantages_whatever_the_other_rows_are(alpha, expected):
  for other in ([[0, 0]], [[5, 1], [2, 2]]):
    found = advantages([[1, 1, 1], [1, 0.1, 0]], other, alpha=alpha)
    assert found == pytest.approx(expected, abs=1e-4)


def test_flat_orders_that_differ_still_teach():
  assert advantages([[1] * 3, [0.1] * 3]) == pytest.approx([0.8216] * 3 + [-0.8216] * 3, abs=1e-4)
  assert not advantages([[1] * 3, [0.1] * 3], alpha=1).any()
  assert not advantages([[0.1] * 3] * 2).any()


def test_one_order_is_grpo_and_a_failed_reward_joins_no_baseline():
  assert advantages([[1, 0.1, 0]], alpha=0.4) == pytest.approx(grpo(np.array([1, 0.1, 0])))
  # Pooled: 1, 0, 0 give 2 / sqrt(3) and half that. Within the first order: 1 / sqrt(2).
  found = advantages([[1, 0, None], [0, None]], alpha=0.5)
  assert found == pytest.approx([0.9309, -0.6422, 0, -0.2887, 0], abs=1e-4)


@pytest.mark.parametrize(("columns", "held"), [(3, 2), (4, 5), (6, 144)])
def test_a_fifth_of_the_orders_is_held_out_but_never_the_files(columns, held):
  trained, unseen = (set(draw_orders(columns, 999, 0, held_out=x)) for x in (False, True))
  assert len(unseen) == held and not trained & unseen and tuple(range(columns)) in trained
  assert len(trained | unseen) == math.factorial(columns)


def test_so_too_with_many_columns():
  trained, unseen = (set(draw_orders(8, 600, 0, held_out=x)) for x in (False, True))
  assert len(trained) == len(unseen) == 600 and not trained & unseen
  assert sorted(draw_orders(500, 1, 0)[0]) == list(range(500))


def test_orders_repeat_only_when_there_are_too_few():
  assert all(len(set(draw_orders(3, 4, seed))) == 4 for seed in range(20))
  assert collections.Counter(draw_orders(2, 4, 0)) == {(0, 1): 2, (1, 0): 2}
  assert draw_orders(1, 2, 0, held_out=True) == [(0,), (0,)]


def right_if_a_is_before_b(examples, run):
  return [[said(e, reward=float(e.prompt.index("a") < e.prompt.index("b")))] * 2 for e in examples]


def prompts(collect, examples, seed=0, step=0):
  groups = collect(examples, types.SimpleNamespace(seed=seed, step=step))
  return [[e.example.prompt for e in group] for group in groups]


def test_a_group_is_one_row_in_several_orders():
  run, rows = types.SimpleNamespace(seed=0, step=0), [row(), row("1", clauses="abxy")]
  groups = ColumnOrders(right_if_a_is_before_b, count=19)(rows, run)
  for example, group in zip(rows, groups, strict=True):
    assert [e.example.fields[ORDER] for e in group] == sorted([*range(19)] * 2)
    assert len({e.example.prompt for e in group}) == 19
    assert {("".join(sorted(e.example.prompt[:-1])), e.example.answer) for e in group} == {
      (example.prompt[:-1], example.answer)
    }
    assert collector_metrics(group) == {"orders/flat": 1, "orders/only_pooled": 1}
  (alone,) = ColumnOrders(right_if_a_is_before_b, count=1)(rows[:1], run)
  assert collector_metrics(alone) == {"orders/flat": 1, "orders/only_pooled": 0}


def test_orders_are_new_at_each_visit_and_follow_from_the_step():
  collect, wide = ColumnOrders(right_if_a_is_before_b), [row(clauses="abcdefgh")] * 2
  visits = [prompts(collect, wide, *at) for at in ((0, 0), (0, 0), (0, 1), (1, 2))]
  assert len({group[0] for visit in visits for group in visit}) == 8
  assert prompts(ColumnOrders(right_if_a_is_before_b), wide, 0, 1) == visits[2]


def test_evaluation_meets_the_same_unseen_orders_every_time():
  collect = unseen_orders(right_if_a_is_before_b)
  (unseen,) = prompts(collect, [row()])
  assert (
    len(set(unseen)) == 4 and prompts(collect, [row("1", clauses="baxy"), row()], 3, 7)[1] == unseen
  )
  trained = prompts(ColumnOrders(right_if_a_is_before_b), [row()] * 50)
  assert not set(unseen) & set(itertools.chain(*trained))
  groups = collect([row(), row(clauses="bacd")], None)
  assert [collector_metrics(g)["correct_in_file_order"] for g in groups] == [1, 0]


def test_bad_settings_are_refused():
  wrong_way = changed(CONFIG, {"rollout.collector": "dynamic_sampling, column_orders"})
  with pytest.raises(ValueError, match="before dynamic_sampling"):
    ColumnOrders(right_if_a_is_before_b, config=wrong_way)
  with pytest.raises(UserError, match="adds or drops groups"):
    prompts(ColumnOrders(lambda examples, run: []), [row()])
  with pytest.raises(UserError, match=r"Set data\.row_function=table"):
    ColumnOrders(right_if_a_is_before_b).check_examples([Example("t:1", "1+1=")])
  with pytest.raises(ValueError, match="count is 0, but must be at least 1"):
    unseen_orders(right_if_a_is_before_b, count=0)
  with pytest.raises(ValueError, match="from 0 to 1"):
    TwoLevelAdvantage(alpha=1.5)


@pytest.mark.parametrize(
  ("gold", "text", "reward"),
  [
    *(("good", text, 1) for text in (" Good.", "**good**", "Not 1.\nThe class is: `good`")),
    *(("good", text, 1) for text in ("<think>1</think><answer>good</answer>", r"\boxed{good} so")),
    *((gold, gold, 1) for gold in LABELS),
    *(("good", text, 1) for text in ("good\n\nIt is safe.", "Good. So", "It would be good.")),
    ("good", "good\nNo, the answer is 1", 0.1),
    ("1", "1. Look at the row", 0),
    ("1", "Answer - 1.0", 1),
    ("good", "very good", 0.1),
    ("Ab", "aB", 0.1),
    ("new", "good", 0.1),
    *(("good", text, 0) for text in ("", "fine", "good or 1", "It is not good", "I don't know")),
    ("good", r"\boxed{1} \boxed{good}", 0),
    ("Ab", "ab", 0),
    ("new", "new", 0),
  ],
)
def test_the_reward_of_a_label(gold, text, reward):
  outcome = {1: Outcome.CORRECT, 0.1: Outcome.WRONG, 0: Outcome.MALFORMED}[reward]
  assert TableAnswer(config=CONFIG)([said(row(gold), text)]) == [Score(reward, outcome=outcome)]


def test_the_reward_of_a_number():
  rewards = {"0.3": 1, "0.4": 1, "It is .2.": 1, "0.41": 0.1, "-0.3": 0.1, "1,000": 0.1, "0": 0.1}
  rewards |= dict.fromkeys(["nan", "1e999", "0.3 or 0.5", "0,3", "low"], 0)
  scores = TableAnswer(config=CONFIG)([said(row("0.3", (), 1.0), text) for text in rewards])
  assert [score.total for score in scores] == list(rewards.values())


def test_a_response_must_be_finished_and_in_the_configs_format():
  cut = [said(row("1"), text, truncated=True) for text in ("1", "<answer>1</answer> so", "1\nAs")]
  assert [score.total for score in TableAnswer(config=CONFIG)(cut)] == [0, 1, 1]
  tags = TableAnswer(config=changed(CONFIG, {"reward.answer_format": "tags"}))
  texts = ("1", "<think></think><answer>1</answer>")
  assert [score.total for score in tags([said(row("1"), text) for text in texts])] == [0, 1]


def test_the_figures():
  def answered(example, *texts, orders=((0, 1), (1, 0), (2, 0))):
    return [said(reordered(example, o), text) for o, text in zip(orders, texts, strict=True)]

  figures = TableFigures(config=CONFIG)
  groups = [
    answered(row("good"), "good", "Good.", "1"),
    answered(row("good"), "good", "good", "good"),
    answered(row("1"), "1", "huh", "huh"),
  ]
  expected = {"balanced_accuracy": (5 / 6 + 1 / 3) / 2, "agreement": 4 / 9, "best_constant": 2 / 3}
  assert figures(groups, None) == pytest.approx(expected)
  numbers = [answered(row("10", (), 20.0), "14", "15", "huh")]
  expected = {"nmae": 1.45 / 3, "agreement": 1 / 3, "best_constant": 1}
  assert figures(numbers, None) == pytest.approx(expected)
  spread = [[said(row(gold, (), 20.0))] for gold in ("0", "10", "14", "15")]
  assert figures(spread, None)["best_constant"] == 2 / 4
  repeated = [answered(row(), "good", "good", orders=[(0, 1)] * 2)]
  assert figures(repeated, None)["agreement"] is None


def test_a_sweep_over_the_wording_shares_no_warm_start():
  worded, weighed = (changed(CONFIG, x) for x in ({"table.question": "?"}, {"prpo.alpha": 1.0}))
  assert describe_warm_start(worded) != describe_warm_start(CONFIG) == describe_warm_start(weighed)


def test_a_plan_counts_every_order_of_a_row(monkeypatch):
  asked = []
  monkeypatch.setattr(
    Sampler, "programs", lambda _, params, requests, __: asked.append(requests) or []
  )
  config = changed(rl_lm.load_config("prpo:tiny"), {"column_orders.count": 3, "mesh.data": 1})
  describe_run(config, jax.devices()[:1])
  assert (len(asked[0]), len({request.prompt for request in asked[0]})) == (8 * 3 * 5, 8 * 3)


def test_a_run_fires_the_pooled_term_resumes_exactly_and_evaluates(tmp_path, quick_warm_starts):
  config = changed(rl_lm.load_config("prpo:tiny"), {"mesh.data": 1, "checkpoint.every": 2})
  whole, resumed = tmp_path / "whole", tmp_path / "resumed"
  after = rl_lm.train(config, whole)["after"]
  lines = read_lines(whole / "metrics.jsonl")
  assert all(line["orders/only_pooled"] > 0 for line in lines)
  assert_trained(whole)
  assert all(line["with_advantage"] == pytest.approx(1 - line["flat_groups"]) for line in lines)
  assert (after["examples"], after["samples"]) == (32, 128) and 0 < after["agreement"] < 1

  rl_lm.train(changed(config, {"rl.steps": 2}), resumed)
  rl_lm.train(config, resumed)
  for name in ("samples.jsonl", "hf/model.safetensors"):
    assert (resumed / name).read_bytes() == (whole / name).read_bytes()

  assert main(["--mode=eval", f"--workdir={resumed}"]) == 0
  assert json.loads((resumed / "eval.json").read_text())["after"] == after
