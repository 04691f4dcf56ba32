import bisect
import collections
import json
import math
import random
import tracemalloc

import numpy as np
import pytest

from rl_lm.recipes.heapa import pool as pool_module
from rl_lm.recipes.heapa.heap import MinMaxHeap
from rl_lm.recipes.heapa.lineage import refreshed, scale
from rl_lm.recipes.heapa.pool import Place, Pool

rng = np.random.default_rng


def scored(scores, capacity=None, **options):
  """Returns a pool in which record i has `scores[i]`."""
  pool = Pool(len(scores), capacity or len(scores), **options)
  for record in pool.draw(len(scores), rng(0)):
    pool.archive(record, scores[record])
  pool.refill(rng(0))
  return pool


def by_place(pool, count):
  found = collections.defaultdict(list)
  for record in range(count):
    found[pool.place(record)].append(pool.score(record))
  return found


def test_both_ends_of_the_heap_agree_with_a_sorted_list():
  draws, heap, oracle = random.Random(0), MinMaxHeap(), []
  for turn in range(6000):
    if not oracle or draws.random() < (0.7 if turn % 2000 < 1000 else 0.3):
      heap.push(item := draws.randrange(200))
      bisect.insort(oracle, item)
    elif draws.random() < 0.5:
      assert heap.least() == heap.pop_least() == oracle.pop(0)
    else:
      assert heap.pop_greatest() == oracle.pop()
  assert len(heap) == len(oracle)


SCORES = [-1, -0.8, -0.6, -0.4, -0.2, 0.1, 0.3, 0.5, 0.7, 1]


@pytest.mark.parametrize(
  ("options", "mixed", "chances"),
  [
    ({}, False, {-0.4: 0.5, -0.2: 0.5, 0.1: 0.5, 0.3: 0.5}),
    ({}, True, {1: 1, -0.2: 0.5, 0.1: 0.5}),
    ({"low_fraction": 0.9}, False, {0.3: 0.5, 0.5: 0.5, 0.7: 0.5, 1: 0.5}),
    ({"low_fraction": 0.0}, False, {-1: 0.5, -0.8: 0.5, -0.6: 0.5, -0.4: 0.5}),
  ],
)
def test_a_draw_takes_half_of_those_nearest_the_boundary(options, mixed, chances):
  pool, counts = scored(SCORES, **options), collections.Counter()
  state = pool.get_state()
  for seed in range(300):
    pool.set_state(state)
    counts.update(SCORES[record] for record in pool.draw(2, rng(seed), mixed))
  assert len(pool) == 8
  assert {score: n / 300 for score, n in counts.items()} == pytest.approx(chances, abs=0.1)


def test_unscored_records_go_first_in_their_order():
  pool = Pool(5, 10)
  child = pool.add_child(0, 0.0, 1.0)
  assert [pool.draw(3, rng(0)) for _ in range(3)] == [[0, 1, 2], [3, 4, child], []]


def test_of_equal_scores_the_earliest_is_nearest_the_boundary():
  for fraction in (0.0, 1.0):
    pool = Pool(1, 99, fraction)
    pool.draw(1, rng(0))
    first, second, *_ = (pool.add_child(0, 0.5, 1.0) for _ in range(9))
    state, seen = pool.get_state(), set()
    for seed in range(12):
      pool.set_state(state)
      seen.update(pool.draw(1, rng(seed)))
    assert seen == {first, second}


def test_a_full_pool_evicts_the_hardest_for_a_scored_record_and_the_easiest_for_another():
  pool = scored(SCORES)
  (unscored,) = pool.draw(1, rng(0))
  pool.archive(unscored, math.nan)
  pool.add_child(4, 0.0, 1.0)
  assert pool.describe()["evicted"] == 0
  pool.add_child(4, 0.0, 1.0)
  assert by_place(pool, 12)[Place.EVICTED] == [-1]
  pool.refill(rng(0), "none")
  assert by_place(pool, 12)[Place.EVICTED] == [-1, 1]
  assert (pool.place(unscored), len(pool)) == (Place.COLD, 10)

  cold = Pool(2, 2)
  assert cold.place(cold.add_child(0, 0.0, 1.0)) == Place.EVICTED and len(cold) == 2


def test_a_childs_score_is_its_parents_scaled_and_clipped():
  cases = [(0.5, 1.25), (-0.4, 1.25), (0.9, 0.75), (-0.9, 1.33)]
  assert [scale(*case) for case in cases] == pytest.approx([0.4, -0.5, 1.2, -1.197])
  pool = Pool(1, 9)
  assert [pool.score(pool.add_child(0, *case)) for case in cases] == [0.4, -0.5, 1, -1]


@pytest.mark.parametrize(
  ("refresh", "root", "a"),
  [("child", 0.2492, 0.2167), ("path", 0.3239, 0.2167), ("none", 0.6, 0.2)],
)
def test_a_refill_refreshes_the_archived_records_from_the_leaves_up(refresh, root, a):
  pool = Pool(1, 9)
  for parent, difficulty in [(0, 1.1), (0, 0.8), (1, 1.25), (1, 1.25), (1, 0.75)]:
    pool.add_child(parent, 0.0, difficulty)
  scores = [0.6, 0.2, -0.5, 0.5, -0.4, 0.6]
  for record in pool.draw(6, rng(0)):
    pool.archive(record, scores[record])
  assert pool.refill(rng(0), refresh) == 6
  assert pool.refill(rng(0), refresh) == 0
  assert list(map(pool.score, range(6))) == pytest.approx([root, a, *scores[2:]], abs=1e-4)


def test_a_record_in_the_pool_passes_its_childrens_scores_on_but_keeps_its_own():
  pool = Pool(1, 9)
  pool.archive(*pool.draw(1, rng(0)), 0.0)
  child = pool.add_child(0, 0.2, 1.0)
  pool.add_child(child, 1.0, 1.0)
  pool.refill(rng(0))
  assert (pool.score(0), pool.score(child)) == pytest.approx((0.3, 0.2))


def test_missing_scores_are_passed_over_and_a_lineage_may_be_deep():
  scores = [math.nan, math.nan, 0.4]
  assert refreshed([0], {0: [1, 2]}, scores.__getitem__, lambda _: 0.8, True)[0] == 0.5
  chain = {n: [n + 1] for n in range(5000)}
  assert refreshed([0], chain, lambda _: 0.25, lambda _: 1.0, True)[0] == 0.25


def take_a_step(pool, step):
  random = rng(step)
  if step % 5 == 4:
    pool.refill(random)
  drawn = pool.draw(4, random, mixed=step % 3 == 0)
  for record in drawn:
    score = random.choice([-1, -0.5, 0, 0.5, 1, math.nan])
    pool.archive(record, score)
    pool.add_child(record, score, random.choice([0.75, 1, 1.33]))
  return drawn


def test_the_rules_hold_at_every_step_and_a_snapshot_outlasts_the_next():
  pool, count = Pool(20, 30, 0.3), 20
  for step in range(60):
    snapshot, state = pool.snapshot_state(), pool.get_state()
    drawn = take_a_step(pool, step)
    assert snapshot() == state != pool.get_state()
    resumed = Pool(20, 30, 0.3)
    resumed.set_state(json.loads(json.dumps(state)))
    assert take_a_step(resumed, step) == drawn and resumed.get_state() == pool.get_state()

    places = by_place(pool, count := count + 4)
    low, high = places[Place.LOW], places[Place.HIGH]
    assert max(low, default=-1) <= min(high, default=1)
    assert len(low) == round(0.3 * (len(low) + len(high)))
    assert len(low) + len(high) + len(places[Place.COLD]) == len(pool) <= 30
    assert len(set(drawn)) == 4 and not places[Place.DRAWN]
  assert pool.describe()["evicted"] == len(places[Place.EVICTED]) > 100


class Counted(tuple):
  comparisons = 0

  def __lt__(self, other):
    Counted.comparisons += 1
    return tuple.__lt__(self, other)

  def __gt__(self, other):
    Counted.comparisons += 1
    return tuple.__gt__(self, other)


def test_a_steps_work_grows_with_the_logarithm_of_a_full_pool(monkeypatch):
  entry = pool_module._entry
  monkeypatch.setattr(pool_module, "_entry", lambda *parts: Counted(entry(*parts)))

  def work(size):
    pool = scored(rng(0).uniform(-1, 1, size).tolist())
    pool.add_child(0, 0.0, 1.0)  # The table doubles, which it will not do again for long.
    Counted.comparisons = 0
    tracemalloc.start()
    for step in range(15):
      pool.snapshot_state()
      take_a_step(pool, step)
    _, memory = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert pool.describe()["evicted"] > 30
    return Counted.comparisons, memory

  (few, little), (many, much) = work(2**7), work(2**14)
  assert few < many < 2.6 * few  # The logarithm doubles, and the size grows 128 times.
  assert much < little + 2**14 * 4  # So no column and no heap was copied.
