"""Advantages from per-token rewards, on the host. An episode's arrays have shape [T]."""

from collections.abc import Sequence

import numpy as np


def discounted_returns(rewards: np.ndarray, discount: float = 1.0) -> np.ndarray:
  """Returns G_t = r_t + discount * G_{t+1}, which is 0 after the last token."""
  returns = np.array(rewards, np.float64)
  for t in reversed(range(len(returns) - 1)):
    returns[t] += discount * returns[t + 1]
  return returns


def gae(
  rewards: np.ndarray, values: np.ndarray, discount: float = 1.0, trace_decay: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
  """Returns generalised advantage estimates A, and the value targets A + V.

  A_t = r_t + discount * V_{t+1} - V_t + discount * trace_decay * A_{t+1}.

  Args:
    rewards: The reward at each trained token.
    values: The value of the state before each of them. It is 0 after the last.
    discount: Gamma.
    trace_decay: Lambda: 0 is one-step TD, and 1 is the return minus the value.
  """
  rewards, values = np.asarray(rewards, np.float64), np.asarray(values, np.float64)
  if rewards.ndim != 1 or rewards.shape != values.shape:
    raise ValueError(f"Expected two arrays of shape [T], not {rewards.shape} and {values.shape}.")
  errors = rewards + discount * np.append(values, 0)[1:] - values
  advantages = discounted_returns(errors, discount * trace_decay)
  return advantages, advantages + values


def whiten(episodes: Sequence[np.ndarray]) -> list[np.ndarray]:
  """Returns (x - mean) / sqrt(variance + 1e-8), by the n - 1 variance over all episodes' tokens."""
  tokens = np.concatenate([np.zeros(0), *episodes])
  if tokens.size == 0 or np.ptp(tokens) == 0:
    return [np.zeros(len(episode)) for episode in episodes]
  mean, deviation = tokens.mean(), np.sqrt(tokens.var(ddof=1) + 1e-8)
  return [(episode - mean) / deviation for episode in episodes]


def reinforce_plus_plus(rewards: Sequence[np.ndarray], discount: float = 1.0) -> list[np.ndarray]:
  """Returns the returns-to-go, whitened over the whole batch (REINFORCE++, arXiv 2501.03262)."""
  return whiten([discounted_returns(episode, discount) for episode in rewards])
