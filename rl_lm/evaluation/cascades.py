"""What to expect from asking models in turn until one does not abstain (arXiv 2511.11500)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rl_lm.errors import UserError


class CascadeRates(NamedTuple):
  """The shares of problems that end each way, and the mean number of queries."""

  correct: float
  wrong: float
  abstain: float
  queries: float


def cascade(correct: ArrayLike, wrong: ArrayLike) -> CascadeRates:
  """Returns the rates of a cascade that samples once from each stage.

  Give rates for each problem, not their averages: the problems that reach a late stage are the
  hard ones.

  Args:
    correct: Each stage's chance of a right answer, shape [stages] or [problems, stages].
    wrong: Its chance of a wrong or malformed one, likewise. The rest is abstention.
  """
  c, w = np.atleast_2d(np.asarray(correct, float), np.asarray(wrong, float))
  if c.shape != w.shape or not c.size or not np.all((c >= 0) & (w >= 0) & (c + w <= 1 + 1e-6)):
    raise UserError("A cascade needs two rates for each of its stages, adding up to at most 1.")
  undecided = np.cumprod(np.maximum(1 - c - w, 0), axis=1)
  reached = np.concatenate([np.ones((len(c), 1)), undecided[:, :-1]], axis=1)
  return CascadeRates(
    correct=float((reached * c).sum(axis=1).mean()),
    wrong=float((reached * w).sum(axis=1).mean()),
    abstain=float(undecided[:, -1].mean()),
    queries=float(reached.sum(axis=1).mean()),
  )


def self_cascade(correct: ArrayLike, wrong: ArrayLike, budget: int) -> CascadeRates:
  """Returns the rates of sampling one model up to `budget` times. Inputs have shape [problems]."""
  return cascade(*(np.outer(np.asarray(rate), np.ones(budget)) for rate in (correct, wrong)))
