"""Best-of-N: answers with the sample that a scorer likes best. See docs/rejection_sampling.md."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.errors import UserError
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.types import Episode, Example, Group, Reward, Score


def best_of_k(scores: np.ndarray, rewards: np.ndarray, k: int) -> float:
  """Returns the mean, over all subsets of k samples, of the reward of the one that scores highest.

  That is unbiased for best-of-k. Of equal scores the earlier sample wins.
  """
  count = len(scores)
  wins = [math.comb(count - 1 - rank, k - 1) / math.comb(count, k) for rank in range(count)]
  return float(np.dot(wins, rewards[np.argsort(-scores, kind="stable")]))


def likelihood(episodes: Group) -> list[Score]:
  """The mean log-prob of a response's tokens, which needs no other model and no gold answer."""
  return [Score(float(e.columns["sampler_logprob"][e.chosen].mean())) for e in episodes]


def best_of_n(
  collect: Collector,
  *,
  reward_named: Callable[[str], Reward],
  config: ConfigDict | None = None,
  n: int = 8,
  scorer: str = "likelihood",
) -> Collector:
  """Replaces each of `collect`'s samples by the best of `n`.

  All candidates are graded, and the metrics `best_of_1`, `best_of_2`, `best_of_4`, ... give the
  expected reward with fewer. If the scorer `is_relative`, so that a score depends on the other
  candidates, only 1 and `n` are known.

  Args:
    collect: Any collector that gives a group for each example.
    reward_named: Returns the reward that a name stands for.
    config: The run's.
    n: How many candidates each answer is chosen from.
    scorer: `likelihood`, or whatever `reward.name` takes. It sees the candidates as one group.
  """
  if n < 1:
    raise ValueError(f"n must be at least 1, but is {n}.")
  if not scorer.strip():
    raise ValueError("best_of_n.scorer is empty. Name likelihood, or any reward.")
  try:
    rank = likelihood if scorer == "likelihood" else reward_named(scorer)
  except UserError as error:
    raise UserError(f"best_of_n.scorer is read as a reward. {error}") from error
  if n > 1 and config and (config.eval.temperature == 0 or config.eval.top_k == 1):
    raise ValueError(
      "Greedy decoding would give best_of_n the same candidate n times. Set eval.temperature above "
      "0, and eval.top_k to another value than 1."
    )
  grader = getattr(getattr(collect, "reward", None), "name", "")
  is_oracle = getattr(rank, "needs_answer", False) or getattr(rank, "name", None) == grader
  relative = any(getattr(f, "is_relative", False) for f in getattr(rank, "functions", ()))
  sizes = sorted({1, n} | {2**power for power in range(0 if relative else n.bit_length())})

  def collect_best(examples: Sequence[Example], run: Handle) -> list[Group]:
    if is_oracle and hosts.is_first():
      logging.warning(
        "best_of_n.scorer=%s is the grading reward or reads the gold answer. The result is an "
        "upper bound, like pass@%d, and not what the model can do on its own.",
        *(scorer, n),
      )
    drawn = collect([example for example in examples for _ in range(n)], run)
    # For each example, for each of its samples, the n candidates.
    pools = [list(zip(*drawn[i * n : i * n + n], strict=True)) for i in range(len(examples))]
    ungraded = [[dataclasses.replace(e, score=Score(None)) for e in c] for p in pools for c in p]
    scores = [[e.score for e in group] for group in run.score(rank, ungraded, len(ungraded))]
    _report_failures(scorer, [score for group in scores for score in group])
    remaining = iter(scores)
    return [[_best(candidates, next(remaining), sizes) for candidates in pool] for pool in pools]

  return collect_best


def _best(candidates: Sequence[Episode], scores: Sequence[Score], sizes: Sequence[int]) -> Episode:
  values = np.array([-math.inf if s.total is None else s.total for s in scores])
  rewards = np.array([episode.score.total for episode in candidates], float)  # None is NaN.
  best = candidates[int(np.argmax(values))]
  if np.isnan(rewards).any():
    return best
  return best.with_metrics({f"best_of_{k}": best_of_k(values, rewards, k) for k in sizes})


def _report_failures(scorer: str, scores: Sequence[Score]) -> None:
  errors = [score.error for score in scores if score.total is None]
  if errors and len(errors) == len(scores):
    raise UserError(f"best_of_n.scorer={scorer} failed on every candidate. {errors[0]}")
  if errors and hosts.is_first():
    logging.warning(
      "best_of_n.scorer=%s failed on %d of %d candidates, which rank last. %s",
      *(scorer, len(errors), len(scores), errors[0]),
    )
