"""Shapley values of a case's facts, and the weights that are made of them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

# Sets of facts, each as their places in rising order -> the worth v of each.
Worth: TypeAlias = Callable[[Sequence[tuple[int, ...]]], Sequence[float]]


def exact_shapley(count: int, worth: Worth) -> np.ndarray:
  """Returns phi_i = sum over S of |S|! (n - |S| - 1)! / n! (v(S + i) - v(S)), from 2^n worths."""
  masks = np.arange(2**count)
  subsets = [tuple(i for i in range(count) if mask >> i & 1) for mask in range(2**count)]
  worths, sizes = np.array(worth(subsets), float), np.array(list(map(len, subsets)))
  shares = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)])
  values = np.zeros(count)
  for fact in range(count):
    without = masks[masks >> fact & 1 == 0]
    values[fact] = shares[sizes[without]] @ (worths[without | 1 << fact] - worths[without])
  return values


def sampled_shapley(
  count: int, worth: Worth, random: np.random.Generator, fewest: int, most: int, tolerance: float
) -> np.ndarray:
  """Returns each fact's mean gain over random orderings. The gains sum to v(all) - v(none).

  It stops after `most` orderings, or from `fewest` on once one moves the means by less than
  `tolerance` on average. No ordering is cut short, and no set's worth is asked for twice.
  """
  known: dict[tuple[int, ...], float] = {}
  means = np.zeros(count)
  for number in range(1, most + 1):
    order = random.permutation(count).tolist()
    starts = [tuple(sorted(order[:size])) for size in range(count + 1)]
    if new := list(itertools.filterfalse(known.__contains__, starts)):
      known.update(zip(new, worth(new), strict=True))
    change = np.zeros(count)
    change[order] = (np.diff([known[start] for start in starts]) - means[order]) / number
    means += change
    if number >= fewest and np.abs(change).mean() < tolerance:
      break
  return means


def softmax_weights(values: np.ndarray, temperature: float) -> np.ndarray:
  """Returns softmax(values / temperature)."""
  weights = np.exp((values - values.max()) / temperature)
  return weights / weights.sum()
