"""Times the work that a step does on a full HeaPA pool, at three sizes.

  python -m benchmarks.heapa_pool

A step takes in 512 variants, draws 512 records, archives them and takes the snapshot that the loop
needs. Here it also reinserts them at once, so the pool stays full and each evicts a record.
"""

import json
import statistics
import time

import numpy as np

from rl_lm.recipes.heapa.pool import Pool

_BATCH, _STEPS = 512, 20


def measure(size: int) -> str:
  random, pool = np.random.default_rng(0), Pool(size, size)

  def draw_and_score(count: int) -> list[int]:
    drawn = pool.draw(count, random)
    for record, right in zip(drawn, random.integers(17, size=count).tolist(), strict=True):
      pool.archive(record, right / 8 - 1)  # As in groups of 16.
    return drawn

  draw_and_score(size)
  started = time.process_time()
  pool.refill(random)
  refill, steps = time.process_time() - started, []
  for _ in range(_STEPS):
    started = time.process_time()
    for record in draw_and_score(_BATCH):
      pool.add_child(record, pool.score(record), random.uniform(0.75, 1.33))
    pool.refill(random)
    snapshot = pool.snapshot_state()
    steps.append(time.process_time() - started)
  started = time.process_time()
  saved = json.dumps(snapshot())
  save = time.process_time() - started
  return (
    f"{size:>9,} records: a step {1000 * statistics.median(steps):.0f} ms, with "
    f"{pool.describe()['evicted'] / _STEPS:.0f} evictions; reinserting all {refill:.2f} s; "
    f"a checkpoint {1000 * save:.0f} ms and {len(saved) / 1e6:.1f} MB"
  )


if __name__ == "__main__":
  for exponent in (4, 5, 6):
    print(measure(10**exponent), flush=True)
