"""What the training logs say of items: which go together, and which end a user's history."""

import collections
import random
import statistics
from collections.abc import Sequence
from typing import Any

from rl_lm.recipes.gr2.catalog import Catalog, History

# Every rate starts from this many imagined users who behave as the average one does.
_PRIOR = 5
_WALKS = 20


class Logs:
  """Counts users by item. A visitor's own logs are left out of what is counted for their visit.

  Otherwise the users of training would be easier to please than those of a test.
  """

  def __init__(self, catalog: Catalog, histories: Sequence[History]) -> None:
    self._catalog = catalog
    self._items: dict[str, list[int]] = collections.defaultdict(list)
    self._users: list[set[str]] = [set() for _ in catalog.items]
    self._ended: list[set[str]] = [set() for _ in catalog.items]
    for user, items in histories:
      self._items[user] += items
      self._ended[items[-1]].add(user)
      for item in items:
        self._users[item].add(user)
    self._in_order = [sorted(users) for users in self._users]  # A set's order differs by process.
    self._usual_leaving = sum(map(len, self._ended)) / sum(map(len, self._users))

  def candidates(self, user: str, history: Sequence[int], count: int) -> list[int]:
    """Draws items by walks from the history, to another user of that item, to any item of theirs.

    The whole catalogue makes up for what the walks do not find.
    """
    draw, found = random.Random(f"{user} {history}"), dict[int, None]()
    count = min(count, len(self._catalog) - len({*history}))
    for _ in range(_WALKS * count):
      if len(found) == count:
        break
      other = draw.choice(self._in_order[draw.choice(history)] or [user])
      if other != user and (item := draw.choice(self._items[other])) not in history:
        found[item] = None
    while len(found) < count:
      if (item := draw.randrange(len(self._catalog))) not in history:
        found[item] = None
    return draw.sample(list(found), count)

  def describe(
    self, user: str, history: Sequence[int], candidates: Sequence[int]
  ) -> dict[str, Any]:
    """Returns all that `LoggedUser` needs to know for one visit, by the items' ids."""
    ids = {item: self._catalog.items[item].id for item in candidates}
    totals = {ids[i]: sum(self._chance(i, own, user) for own in history) for i in ids}
    return {
      "after_history": totals,
      "after": {ids[j]: {ids[i]: self._chance(i, j, user) for i in ids} for j in ids},
      "usual_score": statistics.fmean(totals.values()) / len(history),
      "leaving": {ids[item]: self._leaving(item, user) for item in ids},
      "usual_leaving": self._usual_leaving,
    }

  def _chance(self, item: int, given: int, user: str) -> float:
    """The share of those who chose `given` who also chose `item`."""
    own, others = self._users[item], self._users[given]
    usual = (_count(own, user) + 1) / (len(self._items) - (user in self._items) + 2)
    return (_count(own & others, user) + _PRIOR * usual) / (_count(others, user) + _PRIOR)

  def _leaving(self, item: int, user: str) -> float:
    """The share of those who chose it whose history ends with it."""
    ended, chose = _count(self._ended[item], user), _count(self._users[item], user)
    return (ended + _PRIOR * self._usual_leaving) / (chose + _PRIOR)


def _count(users: set[str], but: str) -> int:
  return len(users) - (but in users)
