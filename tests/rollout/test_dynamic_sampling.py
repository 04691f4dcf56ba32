import dataclasses
import types

import pytest

from rl_lm.errors import UserError
from rl_lm.rollout.sources import UniformSource
from rl_lm.rollout.wrappers import dynamic_sampling, is_mixed
from rl_lm.types import Outcome, Score
from tests.helpers import episode, tiny_run


def graded(reward, outcome, **fields):
  return dataclasses.replace(episode([1], [1]), score=Score(reward, outcome=outcome), **fields)


def collect(examples, run):
  """An example is its own pair of rewards."""
  return [[episode([1], [1, 1], reward) for reward in example] for example in examples]


def handle(*rounds):
  return types.SimpleNamespace(more_examples=lambda count, attempt: rounds[attempt - 1][:count])


def rewards(groups):
  return [tuple(e.score.total for e in group) for group in groups]


def test_groups_are_mixed_by_correctness_and_not_by_length_terms_failures_or_anchors():
  right, wrong = graded(1, Outcome.CORRECT), graded(0, Outcome.WRONG)
  assert is_mixed([right, wrong])
  assert not is_mixed([right, graded(0.5, Outcome.CORRECT)])
  assert not is_mixed([wrong, graded(-1, Outcome.MALFORMED), graded(None, None)])
  assert not is_mixed([wrong, graded(1, Outcome.CORRECT, off_policy=True)])
  assert is_mixed([graded(0.2, None), graded(0.3, None)])


def test_the_batch_is_refilled_and_the_surplus_dropped():
  run = handle([(0, 0), (1, 1)], [(2, 0), (3, 0)], [(9, 0), (9, 0)])
  groups = dynamic_sampling(collect)([(1, 0), (0, 0)], run)
  assert rewards(groups) == [(1, 0), (2, 0)]
  assert groups[0][0].metrics == {
    "sampling/rounds": 3,
    "sampling/keep_rate": 3 / 6,
    "sampling/filled": 1,
    "sampling/tokens": 24,
    "sampling/reward": 8 / 12,
  }


def test_at_the_limit_the_step_takes_what_there_is():
  twice = dynamic_sampling(collect, rounds=2)
  short = twice([(0, 0), (1, 1)], handle([(1, 0), (1, 1)]))
  assert rewards(short) == [(1, 0)] and short[0][0].metrics["sampling/filled"] == 0.5
  assert rewards(twice([(0, 0)], handle([(1, 1)]))) == [(1, 1)]
  with pytest.raises(UserError, match="kept no group in 2 rounds"):
    dynamic_sampling(lambda examples, run: [], rounds=2)([(0, 0)], handle([(0, 0)]))


def test_refills_differ_by_attempt_and_step_and_leave_the_epochs_order_alone():
  run = tiny_run()
  run.source = UniformSource(range(1000))
  first = run.source.examples(5, run)
  drawn = [run.at_step(step).more_examples(5, attempt) for step in (0, 1) for attempt in (1, 2)]
  assert len({tuple(examples) for examples in (first, *drawn)}) == 5
  assert run.more_examples(5, 1) == drawn[0] and run.source.examples(5, run) == first
