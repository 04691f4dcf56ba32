from numpy.testing import assert_array_equal

from rl_lm.objectives import segments
from tests.objectives.packing import pack


def test_neighbours_in_a_row_stay_apart_and_observations_are_skipped(transform):
  episodes = [
    dict(logprob=[1.0, 9, 3, 9], mask=[True, False, True, False]),
    dict(logprob=[9.0], mask=False),
    dict(logprob=[4.0, 5, 6]),
  ]
  stats, batch = pack(episodes, shape=(1, 9))
  assert_array_equal(
    transform(segments.episode_sum)(stats.logprob, batch), [[0, 4, 4, 4, 4, 0, 15, 15, 15]]
  )
  assert_array_equal(
    transform(segments.episode_mean)(stats.logprob, batch), [[0, 2, 2, 2, 2, 0, 5, 5, 5]]
  )
  assert_array_equal(transform(segments.tokens_left)(batch)[batch.mask], [1, 0, 2, 1, 0])
  assert_array_equal(transform(segments.last_tokens)(batch), [[0, 0, 0, 1, 0, 0, 0, 0, 1]])
