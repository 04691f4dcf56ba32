import datetime
import decimal
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

from rl_lm.errors import UserError
from rl_lm.rollout import episode_bytes
from rl_lm.rollout.queue import ExperienceQueue
from rl_lm.types import Episode, Example, Outcome, Score


def test_each_task_gets_each_whole_group_once_when_its_columns_are_ready():
  queue = ExperienceQueue()
  first, second = queue.add(0, response="ab"), queue.add(0, response="cd")
  queue.add(1, response="ef", reward=[1, 1])
  queue.write(first, reward=[0, 1])
  with pytest.raises(ValueError, match="a value for each row"):
    queue.write(second, reward=[1])
  queue.end(0)
  assert list(queue.consume("train", ["response", "reward"], 0)) == [first]
  assert list(queue.consume("train", ["response", "reward"], 0)) == []
  assert list(queue.consume("reference", ["response"], 0)) == [first, second]


def test_concurrent_consumers_share_a_task_and_wait_for_the_writer():
  queue = ExperienceQueue()

  def consume(task):
    return [rows.columns["reward"][0] for rows in queue.consume(task, ["reward"], 0)]

  with ThreadPoolExecutor(4) as pool:
    taken = pool.map(consume, ["train", "train", "train", "log"])
    for number, rows in enumerate([queue.add(0, response="a") for _ in range(200)]):
      queue.write(rows, reward=[number])
    queue.end(0)
    *trainers, log = taken
  assert sorted(n for numbers in trainers for n in numbers) == log == list(range(200))


def test_an_error_reaches_every_waiter_of_its_batch_and_no_other():
  queue = ExperienceQueue()
  rows, other = queue.add(1, response="a"), queue.add(0, response="a")
  with ThreadPoolExecutor(2) as pool:
    waiters = [
      pool.submit(queue.read, rows, "reward"),
      pool.submit(list, queue.consume("train", ["reward"], 1)),
    ]
    queue.fail(1, error := RuntimeError("the scorer died"))
    queue.end(1)
    assert [waiter.exception() for waiter in waiters] == [error, error]
  queue.end(0)
  assert list(queue.consume("train", ["response"], 0)) == [other]


def with_fields(**fields):
  hidden = np.array([[1.5, -2]], jnp.bfloat16)
  example = Example("a:1", [{"role": "user", "content": "\ud800"}], "2", fields)
  score = Score(0.5, {"part": np.float32(0.25)}, Outcome.ABSTAIN)
  ids = np.array([7], np.int32)
  return Episode(example, (1, 2), ids, ids > 0, ids, "x", True, 3, False, score, {"h": hidden})


def test_episodes_come_back_from_bytes_as_they_were():
  episode = with_fields(
    when=datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.UTC),
    day=datetime.date(2026, 1, 2),
    wait=datetime.timedelta(2, 3, 4),
    price=decimal.Decimal("1.10"),
    nested={1: [(b"\0", None), -(10**40), True, float("inf")]},
  )
  assert repr(episode_bytes.from_bytes(episode_bytes.to_bytes([[episode]]))) == repr([[episode]])


def test_a_field_that_cannot_be_saved_is_refused():
  with pytest.raises(UserError, match=r"holds a function.*max_staleness=0"):
    episode_bytes.to_bytes(with_fields(check=lambda: 0))
