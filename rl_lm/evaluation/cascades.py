"""Asking models in turn until one does not abstain (arXiv 2511.11500), and what to expect of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from rl_lm.errors import UserError
from rl_lm.types import Episode, Example, Group

# (examples, responses to each) -> groups of new responses.
Sample: TypeAlias = Callable[[Sequence[Example], int], Sequence[Group]]


class Decision(NamedTuple):
  """The response that stands for a prompt, and how many were sampled to reach it."""

  episode: Episode
  queries: int


class Cascade:
  """The responses so far to each example. The first that does not abstain is the last."""

  def __init__(self, examples: Sequence[Example], abstains: Callable[[Episode], bool]) -> None:
    self._examples, self._abstains = examples, abstains
    self._responses: list[list[Episode]] = [[] for _ in examples]
    self.undecided = list(range(len(examples)))

  def ask(self, sample: Sample) -> None:
    """Adds a stage: one response from `sample` to each example that has only had abstentions."""
    if self.undecided:
      groups = sample([self._examples[place] for place in self.undecided], 1)
      for place, (episode,) in zip(self.undecided, groups, strict=True):
        self._responses[place].append(episode)
      self.undecided = [p for p in self.undecided if self._abstains(self._responses[p][-1])]

  def decisions(self, stages: int) -> list[Decision]:
    """Returns where each example stood after this many stages."""
    return [Decision(asked[:stages][-1], len(asked[:stages])) for asked in self._responses]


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
