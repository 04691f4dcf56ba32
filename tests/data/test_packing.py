import dataclasses

import numpy as np
import pytest

from rl_lm.buckets import bucket
from rl_lm.data.packing import pack
from rl_lm.errors import UserError
from rl_lm.types import NO_ID
from tests.helpers import episode


def test_a_group_shares_one_copy_of_its_prompt():
  # Id 0 fills the padding, and is still a token like any other.
  group = [episode([7, 0, 9], [1, 0], advantage=0.5), episode([7, 0, 9], [3], advantage=-1)]
  ((batch, places),) = pack(group, [0.25, 0.5], 128)
  assert places == {0: (0, slice(0, 2)), 1: (0, slice(2, 3))}
  assert batch.inputs[0, :6].tolist() == [9, 1, 9, 7, 0, 0]
  assert batch.targets[0, :3].tolist() == [1, 0, 3]
  assert batch.mask[0, :6].tolist() == [1, 1, 1, 0, 0, 0]
  assert batch.weight[0, :4].tolist() == [0.25, 0.25, 0.5, 0]
  assert batch.advantage[0, :4].tolist() == [0.5, 0.5, -1, 0]
  assert batch.layout.position[0, :5].tolist() == [2, 3, 2, 0, 1]
  assert batch.layout.episode[0, :6].tolist() == [0, 0, 1, NO_ID, NO_ID, NO_ID]
  assert batch.layout.prefix[0, :6].tolist() == [0, 0, 0, 0, 0, NO_ID]


def test_an_off_policy_episode_is_marked():
  given = dataclasses.replace(episode([7], [3]), off_policy=True)
  ((batch, _),) = pack([episode([7], [1, 0]), given], [1, 1], 128)
  assert batch.columns["off_policy"][0, :4].tolist() == [False, False, True, False]


@pytest.mark.parametrize("order", [1, -1])
def test_a_column_that_only_some_episodes_have_is_named(order):
  with pytest.raises(UserError, match="the column 'x'"):
    list(pack([episode([7], [1]), episode([7], [3], x=1)][::order], [1, 1], 128))


@pytest.mark.parametrize("seed", range(30))
def test_every_episode_can_be_read_back_whole(seed):
  random = np.random.default_rng(seed)
  prompts = [random.integers(0, 3, random.integers(1, 200)) for _ in range(4)]
  episodes = [
    episode(prompts[random.integers(4)], random.integers(0, 9, random.integers(1, 150)), x=index)
    for index in range(random.integers(1, 30))
  ]
  budget, rows, seen = int(random.choice([128, 256, 1024])), int(random.choice([1, 3, 4])), []
  for batch, places in pack(episodes, np.ones(len(episodes)), budget, rows):
    layout = batch.layout
    assert len(batch.inputs) == rows
    assert batch.mask.sum() == sum(len(episodes[index].tokens) for index in places)
    for index, (r, span) in places.items():
      own = layout.episode == layout.episode[r, span.start]
      prefix = (layout.prefix[r] == layout.prefix[r, span.start]) & (layout.episode[r] == NO_ID)
      read = [*batch.inputs[r, prefix], *batch.inputs[own], batch.targets[own][-1]]
      assert read == [*episodes[index].context, *episodes[index].tokens]
      assert [*layout.position[r, prefix], *layout.position[own]] == list(range(len(read) - 1))
      assert (batch.columns["x"][own] == index).all()
      assert (layout.prefix[r] != NO_ID).sum() <= max(budget, len(read) - 1)
    seen += places
  assert sorted(seen) == list(range(len(episodes)))


def test_spare_devices_get_a_share():
  episodes = [episode([i] * 10, [1] * 100) for i in range(8)]
  ((batch, _),) = pack(episodes, np.ones(8), 1024, rows=4)
  assert batch.mask.shape == (4, 256) and batch.mask.sum(1).tolist() == [200] * 4


def test_buckets_are_few_and_waste_little():
  sizes = np.arange(1, 16_385)
  rounded = np.array([bucket(int(size), 128) for size in sizes])
  assert (rounded >= sizes).all() and (rounded <= np.maximum(sizes + 127, 1.25 * sizes)).all()
  assert len(set(rounded)) == 24
