"""Measures of a ranking, computed by trec_eval."""

import re
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rl_lm.errors import UserError
from rl_lm.extras import library

_TREC_NAMES = {"ndcg": "ndcg_cut", "recall": "recall", "hit": "success", "completeness": "recall"}
_EVALUATING = threading.Lock()  # trec_eval keeps its cut-offs in global variables.


class Measure(NamedTuple):
  """`ndcg`, `recall`, `hit` or `completeness`, over the first `depth` documents."""

  kind: str
  depth: int

  @classmethod
  def named(cls, key: str, name: str) -> "Measure":
    """Reads a name such as `ndcg@10`, which is the value of the config's `key`."""
    found = re.fullmatch(r"(\w+)@([1-9]\d{0,6})", name.strip().lower())
    if not found or found[1] not in _TREC_NAMES:
      known = ", ".join(f"{kind}@K" for kind in _TREC_NAMES)
      raise UserError(f"{key}: {name!r} is not a measure. Choose from {known}, with K from 1.")
    return cls(found[1], int(found[2]))

  def __str__(self) -> str:
    return f"{self.kind}@{self.depth}"


def evaluate(
  ranking: Sequence[str], gains: Mapping[str, int], measures: Sequence[Measure]
) -> dict[Measure, float]:
  """Returns the measures of one query's ranking of ids. With nothing relevant, all are 0."""
  if not (ranking and gains):
    return dict.fromkeys(measures, 0.0)
  names = {m: f"{_TREC_NAMES[m.kind]}_{m.depth}" for m in measures}
  # With the retriever's own scores, trec_eval would break ties by id.
  run = {name: -float(place) for place, name in enumerate(dict.fromkeys(ranking))}
  with _EVALUATING:
    evaluator = library("pytrec_eval", "retrieval").RelevanceEvaluator(
      {"q": dict(gains)}, set(names.values())
    )
    found = evaluator.evaluate({"q": run})["q"]
    del evaluator  # Its end resets those variables.
  return {
    m: float(found[name] == 1) if m.kind == "completeness" else found[name]
    for m, name in names.items()
  }
