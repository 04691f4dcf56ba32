"""The scheduler against a stand-in for the device, in which each request has a set length."""

import numpy as np
import pytest

from rl_lm.sampling import Request, SamplingParams
from rl_lm.sampling.scheduler import STEPS, Scheduler


def simulate(prompts, lengths, max_rows, devices=1):
  """Returns the prefixes computed, and the rows stepped, live or not."""
  requests = [Request((prompt, 0), (i,)) for i, prompt in enumerate(prompts)]
  scheduler = Scheduler(requests, SamplingParams(1000), max_rows, devices)
  held, prefills, work, finished = {}, 0, 0, []
  while scheduler.busy:
    admitted = scheduler.admit()
    held, prefills = held | admitted, prefills + len(admitted)
    share = len(scheduler.rows) // devices
    if (kept := scheduler.shrink()) is not None:  # No row changes its device.
      assert (kept.reshape(devices, -1) // share == np.arange(devices)[:, None]).all()
    inputs = scheduler.inputs()
    live = {place: row for place, row in enumerate(scheduler.rows) if row}
    assert len(scheduler.rows) % devices == 0 and len(live) > inputs.pause_at
    for place, row in live.items():
      assert held[row.slot] == row.request.prompt[:-1]
      assert inputs.members[row.slot, row.rank] == place
    for _ in range(STEPS):
      work += len(scheduler.rows)
      for place, row in list(live.items()):
        row.tokens.append(1)
        if len(row.tokens) == lengths[row.index]:
          finished.append(live.pop(place).index)
          scheduler.rows[place] = None
      if len(live) <= inputs.pause_at:
        break
  assert sorted(finished) == list(range(len(requests)))
  return prefills, work


@pytest.mark.parametrize("seed", range(40))
def test_every_request_is_answered_from_its_own_prefix(seed):
  random = np.random.default_rng(seed)
  count = random.integers(1, 60)
  prompts, lengths = random.integers(0, 12, count).tolist(), random.integers(1, 60, count)
  prefills, _ = simulate(prompts, lengths, int(random.integers(1, 20)), int(random.choice([1, 4])))
  assert len(set(prompts)) <= prefills <= count


@pytest.mark.parametrize(("max_rows", "devices"), [(32, 1), (256, 1), (256, 4)])
def test_a_prompt_is_computed_once_and_work_follows_the_tokens(max_rows, devices):
  lengths = np.random.default_rng(0).geometric(1 / 60, 256)
  prefills, work = simulate([i // 8 for i in range(256)], lengths, max_rows, devices)
  assert prefills == 32
  assert work < (1.6 if devices == 1 else 2) * lengths.sum() < 256 * lengths.max() / 3


def test_the_cache_is_as_long_as_the_responses_need_and_not_their_limit():
  scheduler = Scheduler([Request((1,), (0,))], SamplingParams(900), 4, 1)
  scheduler.admit()
  lengths = []
  for written in (0, 240, 241, 496, 497, 899):
    scheduler.rows[0].tokens = [1] * written
    lengths.append((scheduler.grow(), scheduler.cache_length))
  assert lengths == [(0, 256), (0, 256), (1, 512), (0, 512), (1, 900), (0, 900)]


def test_refills_share_a_few_shapes_and_the_usual_batch_is_not_padded():
  def shape(groups, usual_rows):
    requests = [Request((i // 4, 0), (i,)) for i in range(4 * groups)]
    scheduler = Scheduler(requests, SamplingParams(9), 64, 1, usual_rows)
    return len(scheduler.rows), scheduler.slots

  assert {shape(groups, 48) for groups in range(1, 13)} == {(4 * n, n) for n in (1, 2, 4, 8, 12)}
  assert [shape(groups, 48) for groups in (12, 13, 40)] == [shape(n, 0) for n in (12, 13, 40)]
