"""A heap with two ends. `heapq` has one, but the pool samples at one and evicts at the other."""

import operator
from typing import Any


class MinMaxHeap:
  """Adds an item, or removes the least or the greatest, in O(log n) comparisons at worst.

  An item on an even level is the least of its subtree, and one on an odd level the greatest.
  """

  def __init__(self) -> None:
    self._items: list[Any] = []

  def __len__(self) -> int:
    return len(self._items)

  def least(self) -> Any:
    """Returns the least item, and leaves it in."""
    return self._items[0]

  def push(self, item: Any) -> None:
    """Adds an item."""
    items, place = self._items, len(self._items)
    items.append(item)
    if place and _outranks(place)(items[parent := (place - 1) // 2], item):
      items[place], place = items[parent], parent
    outranks = _outranks(place)
    while place > 2 and outranks(item, items[grandparent := (place - 3) // 4]):
      items[place], place = items[grandparent], grandparent
    items[place] = item

  def pop_least(self) -> Any:
    """Removes the least item, and returns it."""
    return self._pop(0)

  def pop_greatest(self) -> Any:
    """Removes the greatest item, and returns it."""
    return self._pop(max(range(min(len(self), 3)), key=self._items.__getitem__))

  def _pop(self, place: int) -> Any:
    items, outranks = self._items, _outranks(place)
    best = min if outranks is operator.lt else max
    taken, item = items[place], items.pop()
    if place == (size := len(items)):
      return taken
    while (child := 2 * place + 1) < size:
      below = [*range(child, child + 2), *range(2 * child + 1, 2 * child + 5)]
      heir = best((i for i in below if i < size), key=items.__getitem__)
      if not outranks(items[heir], item):
        break
      items[place], place = items[heir], heir
      if heir <= child + 1:
        break
      if outranks(items[parent := (heir - 1) // 2], item):
        items[parent], item = item, items[parent]
    items[place] = item
    return taken


def _outranks(place: int) -> Any:
  return operator.lt if (place + 1).bit_length() % 2 else operator.gt
