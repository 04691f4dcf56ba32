"""Todorov's five stages, and the narrativity of a story whose sentences are labelled with them."""

import collections
from collections.abc import Sequence

import numpy as np

ORDER = "EDRAN"
# By letter. The last is for a sentence that is at no stage.
NAMES = {
  "E": "Equilibrium",
  "D": "Disruption",
  "R": "Recognition",
  "A": "Attempt",
  "N": "New equilibrium",
  "X": "None",
}
LABELS = "".join(NAMES)
_SPELLINGS = {text.casefold(): label for label, name in NAMES.items() for text in (label, name)}


def label_of(text: str) -> str | None:
  """Returns the letter that a stage's letter or name stands for, in any case."""
  return _SPELLINGS.get(text.strip().casefold().replace("_", " "))


def narrativity(labels: str) -> int:
  """Returns 1 with no disruption, and else the length of the longest rising subsequence."""
  return round(expected_narrativity([np.eye(len(LABELS))[LABELS.index(x)] for x in labels]))


def expected_narrativity(chances: Sequence[np.ndarray]) -> float:
  """Returns the exact mean if each sentence's label is drawn by its own `chances` of `LABELS`."""
  # A state is whether there was a disruption, and the longest rise that ends by each stage.
  states = {(False, (0,) * len(ORDER)): 1.0}
  for sentence in chances:
    after: dict[tuple[bool, tuple[int, ...]], float] = collections.defaultdict(float)
    for (disrupted, rises), mass in states.items():
      for stage in np.flatnonzero(sentence).tolist():
        reached = 1 + (rises[stage - 1] if stage else 0)
        longer = (*rises[:stage], *(max(rise, reached) for rise in rises[stage:]))
        after[disrupted or LABELS[stage] == "D", longer] += mass * sentence[stage]
    states = after
  return float(sum(p * (rises[-1] if disrupted else 1) for (disrupted, rises), p in states.items()))
