"""Proposes the next items from counts of which items were chosen near each other."""

import collections
import functools
from collections.abc import Iterable, Sequence

import numpy as np
from scipy import sparse

from rl_lm.recipes.gr2.catalog import History

REACH = 5


class CoOccurrence:
  """An item-to-item retriever. A user's own histories never count towards their candidates.

  So a training list is no easier than a new user's, though its target is among the histories.

  Two items that are d <= 5 places apart add 2^-d to the count of the later after the earlier, and
  half of that to the reverse. An item's score is the sum of its counts after the history's items,
  halved for each place back. Ties go to the more popular. Powers of 2 keep the sums exact.
  """

  def __init__(self, histories: Sequence[History], items: int) -> None:
    self._items, self._by_user = items, collections.defaultdict(list)
    for history in histories:
      self._by_user[history.user].append(history.items)
    self._all = self._counts(history.items for history in histories)
    self._of_user = functools.lru_cache(1)(lambda user: self._counts(self._by_user.get(user, ())))

  def __call__(self, history: History, count: int) -> list[int]:
    """Returns the `count` items that are likeliest to come next, the best first."""
    scores = np.zeros((2, self._items))
    for sign, counts in ((1, self._all), (-1, self._of_user(history.user))):
      weights = [(1, item, 0.5**age) for age, item in enumerate(history.items[::-1][:REACH])]
      for key, row, weight in [(0, self._items, 1.0), *weights]:
        span = slice(*counts.indptr[row : row + 2])
        scores[key, counts.indices[span]] += sign * weight * counts.data[span]
    best = np.flatnonzero(scores[1] >= np.partition(scores[1], -count)[-count])
    return best[np.lexsort(-scores[:, best])[:count]].tolist()

  def _counts(self, sequences: Iterable[Sequence[int]]) -> sparse.csr_array:
    """Shape [items + 1, items]. The last row has each item's popularity."""
    counts: dict[tuple[int, int], float] = collections.defaultdict(float)
    for items in sequences:
      for place, later in enumerate(items):
        counts[self._items, later] += 1
        for gap, earlier in enumerate(items[max(place - REACH, 0) : place][::-1], 1):
          counts[earlier, later] += 0.5**gap
          counts[later, earlier] += 0.5 ** (gap + 1)
    places = np.array(list(counts), int).reshape(-1, 2).T
    return sparse.csr_array((list(counts.values()), tuple(places)), (self._items + 1, self._items))
