"""Rewards that raise, exit or hang. A hang here lasts for ever, so no result depends on speed."""

import asyncio
import inspect
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rl_lm import signals
from rl_lm.errors import UserError
from rl_lm.rewards import containment, make_reward, timeouts
from tests.rewards.episodes import group, totals


def test_the_sample_that_raises_is_found_and_the_rest_are_compared_without_it():
  def share(completions):
    numbers = [int(text) for text in completions]
    return [number / sum(numbers) for number in numbers]

  scores = make_reward(share)(group("1", "x", "3"))
  assert totals(scores) == [0.25, None, 0.75]
  assert "ValueError" in scores[1].error and "test_containment.py:" in scores[1].error


def test_the_sample_that_is_left_out_of_the_list_is_found():
  scores = make_reward(lambda completions: [1 for text in completions if text])(group("", "a"))
  assert totals(scores) == [None, 1] and "0 values for 1" in scores[0].error


async def exits_async(completions):
  sys.exit(0)


@pytest.mark.parametrize("function", [lambda completions: sys.exit(0), exits_async])
def test_exiting_is_a_failure_and_does_not_end_the_run(function):
  (score,) = make_reward(function)(group("a"))
  assert score.total is None and "SystemExit" in score.error


def waits(completions):
  threading.Event().wait()


def spins(completions):
  while True:
    pass


def scores_the_interruption(completions):
  try:
    waits(completions)
  except BaseException:
    return [0.0] * len(completions)


def hangs_again_as_it_cleans_up(completions):
  try:
    waits(completions)
  finally:
    waits(completions)


async def awaits(completions):
  await asyncio.Event().wait()


@pytest.mark.parametrize(
  "function", [waits, spins, scores_the_interruption, hangs_again_as_it_cleans_up, awaits]
)
def test_a_hang_is_never_a_number_and_three_in_a_row_stop_the_run(function, monkeypatch):
  monkeypatch.setattr(timeouts, "_REPEAT_SECONDS", 0.02)
  reward = make_reward(function, timeout=0.02)
  for _ in range(2):
    scores = reward(group("a", "b"))
    assert totals(scores) == [None, None]
    assert "rows:1: It timed out" in scores[0].error
  with pytest.raises(UserError, match=r"on rows:1, has hung on 3 groups.*\n.*'a'\n.*patience=0"):
    reward(group("a"))


def test_the_sample_that_hangs_is_found_and_does_not_stop_the_run(monkeypatch):
  def runs_code(completions):
    return waits(completions) if "loop" in completions else [1] * len(completions)

  def within(seconds, function, what):
    """Only a call that hangs has a short limit, so that a slow machine fails no other."""
    hangs = "loop" in [episode.text for episode in inspect.getclosurevars(function)[0]["episodes"]]
    return timeouts.call_within(0.02 if hangs else 0, function, what)

  monkeypatch.setattr(containment, "call_within", within)
  reward = make_reward(runs_code)
  for _ in range(4):
    assert totals(reward(group("loop", "a", "loop", "loop"))) == [None, 1, None, None]


def test_hangs_need_not_stop_the_run():
  reward = make_reward(waits, timeout=0.02, stop_on_hangs=False)
  assert [totals(reward(group("a"))) for _ in range(4)] == [[None]] * 4


def test_a_checker_that_hangs_is_timed_too():
  reward = make_reward("binary", checker=lambda answer, gold: waits(answer), timeout=0.02)
  reward.check_gold([group("a")[0].example])
  assert "timed out" in reward(group("a"))[0].error


def test_off_the_main_thread_a_hang_is_left_behind():
  release = threading.Event()
  hung = make_reward(lambda completions: release.wait(), timeout=0.02)
  sound = make_reward(lambda completions: [1], timeout=600)
  with ThreadPoolExecutor(1) as pool:
    first, second = (pool.submit(reward, group("a")).result()[0] for reward in (hung, sound))
  release.set()
  assert "timed out" in first.error and second.total == 1


def test_a_timed_reward_may_set_its_own_alarm():
  def with_alarm(completions):
    signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
    return [1]

  assert totals(make_reward(with_alarm, timeout=600)(group("a"))) == [1]


def test_scores_from_a_call_that_a_held_back_signal_reached_are_void():
  def children_die_once(completions):
    if signals.received():
      return [1]
    os.kill(os.getpid(), signal.SIGINT)
    return [0]

  with pytest.raises(KeyboardInterrupt), signals.handled(), signals.deferred():
    scores = make_reward(children_die_once)(group("a"))
  assert totals(scores) == [1]
