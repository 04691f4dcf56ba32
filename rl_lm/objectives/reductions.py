"""Reductions as loss weights, on the host.

Denominators are counted once, over the whole minibatch. A loss is then sum(weight * token loss),
however the minibatch is cut into microbatches and spread over devices.
"""

from collections.abc import Callable

import numpy as np

from rl_lm.objectives._names import check_name

# (lengths of the non-empty episodes, token limit) -> what each one's token losses are divided by.
REDUCTIONS: dict[str, Callable[[np.ndarray, int], np.ndarray | int]] = {
  "token_mean": lambda lengths, limit: lengths.sum(),
  "sequence_mean": lambda lengths, limit: len(lengths) * lengths,
  "sequence_sum": lambda lengths, limit: len(lengths),
  "constant": lambda lengths, limit: len(lengths) * limit,
  "constant_sum": lambda lengths, limit: limit,
}


def episode_weights(reduction: str, lengths: np.ndarray, max_new_tokens: int) -> np.ndarray:
  """Returns the weight of each trained token of each episode, as float32 of shape [B].

  Args:
    reduction: A name in `REDUCTIONS`.
    lengths: The count of trained tokens in every episode of the minibatch, shape [B]. An episode
      with none gets weight 0 and is in no denominator.
    max_new_tokens: The token limit, which `constant` and `constant_sum` divide by.
  """
  check_name("reduction", reduction, REDUCTIONS)
  lengths = np.asarray(lengths, np.int64)
  if lengths.ndim != 1 or (lengths < 0).any():
    raise ValueError(f"lengths must be a list of token counts, but is {lengths.tolist()}.")
  if max_new_tokens < 1:
    raise ValueError(f"max_new_tokens must be at least 1, but is {max_new_tokens}.")
  trained = lengths > 0
  weights = np.zeros(len(lengths), np.float32)
  if trained.any():
    weights[trained] = 1 / REDUCTIONS[reduction](lengths[trained], max_new_tokens)
  return weights
