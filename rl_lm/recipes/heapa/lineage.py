"""How a variant's score bears on its parent's. Scores run from -1, always wrong, to 1."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence


def scale(score: float, difficulty: float) -> float:
  """Lowers a score of either sign for a difficulty above 1, and raises it for one below."""
  return score / difficulty if score >= 0 else score * difficulty


def clip(score: float) -> float:
  """Keeps a score within -1 and 1. NaN, which stands for no score, stays."""
  return score if math.isnan(score) else min(max(score, -1.0), 1.0)


def refreshed(
  wanted: Iterable[int],
  children: Mapping[int, Sequence[int]],
  score: Callable[[int], float],
  difficulty: Callable[[int], float],
  by_leaves: bool,
) -> dict[int, float]:
  """Returns new scores for `wanted` and their descendants: half their own, half their children's.

  Args:
    wanted: The records whose subtrees are visited.
    children: Of each record that has any. A child's number is above its parent's.
    score: A record's, or NaN if it has none.
    difficulty: A record's, beside its parent.
    by_leaves: Whether a child weighs as much as the leaves under it (PathAgg), or 1 (ChildAgg).
  """
  visited, waiting = set(), list(wanted)
  while waiting:  # A chain of variants can be deeper than Python's stack.
    if (record := waiting.pop()) not in visited:
      visited.add(record)
      waiting += children.get(record, ())

  scores: dict[int, float] = {}
  leaves: dict[int, int] = {}
  for record in sorted(visited, reverse=True):
    own, below = score(record), children.get(record, ())
    leaves[record] = sum(leaves[child] for child in below) or 1
    if weights := {c: leaves[c] if by_leaves else 1 for c in below if not math.isnan(scores[c])}:
      total = sum(weight * scale(scores[c], difficulty(c)) for c, weight in weights.items())
      mean = total / sum(weights.values())
      own = clip(mean if math.isnan(own) else (own + mean) / 2)
    scores[record] = own
  return scores
