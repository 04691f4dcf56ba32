import dataclasses
import types

import pytest

import rl_lm
from rl_lm.commands import resolve
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.evaluation.statistics import _outcomes
from rl_lm.rollout.sources import UniformSource
from rl_lm.rollout.wrappers import (
  collector_metrics,
  difficulty_filter,
  dynamic_sampling,
  is_mixed,
  resample_flat,
)
from rl_lm.types import Outcome, Score
from tests.commands.conftest import read_lines, small_config
from tests.helpers import episode, tiny_run


def graded(reward, outcome, **fields):
  return dataclasses.replace(episode([1], [1]), score=Score(reward, outcome=outcome), **fields)


def collect(examples, run):
  """An example is its own pair of rewards."""
  return [[episode([1], [1, 1], reward) for reward in example] for example in examples]


def handle(*rounds):
  return types.SimpleNamespace(more_examples=lambda count, attempt: rounds[attempt - 1][:count])


def rewards(groups, aside=False):
  return [tuple(e.score.total for e in group) for group in groups if group[0].set_aside == aside]


def test_groups_are_mixed_by_correctness_and_not_by_length_terms_failures_or_anchors():
  right, wrong = graded(1, Outcome.CORRECT), graded(0, Outcome.WRONG)
  assert is_mixed([right, wrong])
  assert not is_mixed([right, graded(0.5, Outcome.CORRECT)])
  assert not is_mixed([wrong, graded(-1, Outcome.MALFORMED), graded(None, None)])
  assert not is_mixed([wrong, graded(1, Outcome.CORRECT, off_policy=True)])
  assert is_mixed([graded(0.2, None), graded(0.3, None)])
  assert is_mixed([wrong, graded(0, Outcome.ABSTAIN)])


def test_a_length_term_beside_a_users_reward_decides_neither_mixing_nor_accuracy():
  config = changed(rl_lm.load_config("dapo"), {"rollout.max_new_tokens": 20})
  config.reward.name = f"{__name__}:right, 0.5*overlong"
  group = [episode([1], [1] * length) for length in (3, 18)]
  scores = resolve.reward_of(config)(group)
  group = [dataclasses.replace(e, score=score) for e, score in zip(group, scores, strict=True)]
  assert [score.total for score in scores] == [1, 0.75]
  assert not is_mixed(group)
  assert list(_outcomes(group, 1)) == [Outcome.CORRECT] * 2


def right(episodes):
  return [1.0] * len(episodes)


def test_the_batch_is_refilled_and_the_surplus_set_aside():
  run = handle([(0, 0), (1, 1)], [(2, 0), (3, 0)], [(9, 0), (9, 0)])
  groups = dynamic_sampling(collect)([(1, 0), (0, 0)], run)
  assert rewards(groups) == [(1, 0), (2, 0)]
  assert rewards(groups, aside=True) == [(0, 0), (0, 0), (1, 1), (3, 0)]
  assert groups[0][0].metrics == {
    "sampling/rounds": 3,
    "sampling/keep_rate": 3 / 6,
    "sampling/filled": 1,
    "sampling/tokens": 24,
  }


def test_at_the_limit_the_step_takes_what_there_is():
  twice = dynamic_sampling(collect, rounds=2)
  short = twice([(0, 0), (1, 1)], handle([(1, 0), (1, 1)]))
  assert rewards(short) == [(1, 0)] and short[0][0].metrics["sampling/filled"] == 0.5
  assert rewards(twice([(0, 0)], handle([(1, 1)]))) == []
  with pytest.raises(UserError, match="List resample_flat before"):
    resample_flat(twice)([(0, 0)], handle([(1, 1)]))
  with pytest.raises(UserError, match="kept no group in 2 rounds"):
    dynamic_sampling(lambda examples, run: [], rounds=2)([(0, 0)], handle([(0, 0)]))


def test_refills_differ_by_attempt_and_step_and_leave_the_epochs_order_alone():
  run = tiny_run()
  run.source = UniformSource(range(1000))
  first = run.source.examples(5, run)
  drawn = [run.at_step(step).more_examples(5, attempt) for step in (0, 1) for attempt in (1, 2)]
  assert len({tuple(examples) for examples in (first, *drawn)}) == 5
  assert run.more_examples(5, 1) == drawn[0] and run.source.examples(5, run) == first


def test_groups_set_aside_are_logged_observed_and_checked_but_never_trained_on(tmp_path, caplog):
  observed = []

  class Source(UniformSource):
    def observe(self, groups):
      observed.append(len(groups))

  def wrong(episodes):
    """Its totals differ, as with a length term, and one of four fails."""
    return [Score(None, error="flaky"), *(Score(-n, outcome=Outcome.WRONG) for n in (1, 2, 3))]

  keys = {"rollout.collector": "dynamic_sampling", "dynamic_sampling.rounds": 2, "data.eval": ""}
  config = changed(small_config(tmp_path), keys | {"rl.steps": 1, "rl.epochs": 2})
  rl_lm.train(config, tmp_path / "run", reward=wrong, source=Source)
  [line] = read_lines(tmp_path / "run/metrics.jsonl")
  assert (line["reward"], line["failed_rewards"], observed) == (-2, 4, [4])
  assert line["completion_tokens"] == line["sampling/tokens"] and "grad_norm" not in line
  assert "4 of 16 rewards failed" in caplog.text and "has kept no group" in caplog.text
  assert all(sample["set_aside"] for sample in read_lines(tmp_path / "run/samples.jsonl"))


def test_a_collectors_own_choice_of_groups_passes_through_resample_flat():
  def choosy(examples, run):
    return collect(examples, run)

  choosy.keeps = lambda group: group[0].score.total == 2
  groups = dynamic_sampling(resample_flat(choosy), rounds=1)([(1, 0), (2, 0)], None)
  assert rewards(groups) == [(2, 0)]


def test_the_difficulty_filter_keeps_a_closed_window_and_can_be_refilled():
  batch = [(0, 0.02), (0, 0.01), (0.85, 0.95), (0.9, 1), (0.5, 0.5), (None, None)]
  groups = difficulty_filter(collect)(batch, None)
  assert rewards(groups) == [(0, 0.02), (0.85, 0.95)] and len(groups) == 6
  assert collector_metrics(e for group in groups for e in group) == pytest.approx(
    {"difficulty/keep_rate": 1 / 3, "difficulty/too_hard": 1 / 5, "difficulty/too_easy": 1 / 5}
  )
  refilled = dynamic_sampling(difficulty_filter(collect))(batch[2:4], handle([(0, 0), (0, 1)]))
  assert rewards(refilled) == [(0.85, 0.95), (0, 1)]
  with pytest.raises(ValueError, match="must not be above"):
    difficulty_filter(collect, low=0.5, high=0.4)
