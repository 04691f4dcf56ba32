"""Draws orders of a table's columns, and keeps about a fifth of them for evaluation alone.

Only the number of columns decides which, so no seed or setting lets training see one. The file's
own order is never among them, since the warm start uses it.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

Order: TypeAlias = tuple[int, ...]

FEWEST_COLUMNS = 3  # With fewer, holding an order out would leave nothing to permute.
_MOST_LISTED = 7
_SHARE = 0.2


def draw_orders(
  columns: int, count: int, seed: int | Sequence[int], *, held_out: bool = False
) -> list[Order]:
  """Returns random orders for training, or held-out ones. None repeats until all are used."""
  random = np.random.default_rng(seed)
  if columns <= _MOST_LISTED:
    pool = _pool(columns, held_out)
    places = random.choice(len(pool), min(count, len(pool)), replace=False)
    return [pool[place] for place in np.resize(places, count)]
  drawn: dict[Order, None] = {}
  # The held-out orders outnumber a tenth of all, so this ends.
  while len(drawn) < min(count, math.factorial(columns) // 10):
    order = tuple(random.permutation(columns).tolist())
    if (_rank(order) < _SHARE) == held_out:
      drawn[order] = None
  return list(itertools.islice(itertools.cycle(drawn), count))


@functools.cache
def _pool(columns: int, held_out: bool) -> list[Order]:
  """Few orders are counted out, since by chance too few might be held out to compare."""
  ranked = sorted(itertools.permutations(range(columns)), key=_rank)
  if columns < FEWEST_COLUMNS:
    return ranked
  cut = math.ceil(_SHARE * len(ranked))
  return ranked[:cut] if held_out else ranked[cut:]


def _rank(order: Order) -> float:
  """Returns a hash in [0, 1), or 1 for the file's order."""
  if list(order) == sorted(order):
    return 1.0
  return int.from_bytes(hashlib.blake2b(repr(order).encode(), digest_size=6).digest()) / 2**48
