"""What a task's generator yields, and how it draws without repeats."""

import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Problem(NamedTuple):
  """A prompt, its answer, and any fields that only this task has."""

  prompt: str
  answer: str
  fields: Mapping[str, Any] = {}


def shuffled(size: int, rng: random.Random) -> Iterator[int]:
  """Shuffles `range(size)` by Fisher-Yates, storing only the entries that have moved."""
  moved: dict[int, int] = {}
  for last in range(size - 1, -1, -1):
    pick = rng.randrange(last + 1)
    yield moved.get(pick, pick)
    moved[pick] = moved.pop(last, last)
