"""Critic-free advantages, on the host.

The array-level functions map one group's rewards, shape [G], to advantages of the same shape.
A reward that is not finite is invalid: it stays out of the baseline and gets advantage 0.
"""

from collections.abc import Callable, Sequence

import numpy as np

from rl_lm.types import Advantage, Group


def dr_grpo(rewards: np.ndarray) -> np.ndarray:
  """Returns R - mean(R) (Dr.GRPO, arXiv 2503.20783)."""
  rewards = np.asarray(rewards, np.float64)
  if rewards.ndim != 1:
    raise ValueError(f"Expected one group's rewards, of shape [G], but got {rewards.shape}.")
  valid = np.isfinite(rewards)
  centred = np.zeros_like(rewards)
  # The mean of equal numbers can differ from them by rounding, which would pass for a signal.
  if valid.any() and np.ptp(rewards[valid]) > 0:
    centred[valid] = rewards[valid] - rewards[valid].mean()
  return centred


def grpo(rewards: np.ndarray, eps: float = 1e-6) -> np.ndarray:
  """Returns (R - mean(R)) / (std(R) + eps), with the n - 1 standard deviation."""
  centred = dr_grpo(rewards)
  if not centred.any():
    return centred
  variance = np.sum(centred**2) / (np.isfinite(rewards).sum() - 1)
  return centred / (np.sqrt(variance) + eps)


def rloo(rewards: np.ndarray) -> np.ndarray:
  """Returns each reward minus the mean of the others, which is n / (n - 1) * (R - mean(R))."""
  count = np.isfinite(rewards).sum()
  return dr_grpo(rewards) * count / max(count - 1, 1)


def group_advantage(estimator: Callable[[np.ndarray], np.ndarray]) -> Advantage:
  """Lifts a function from one group's rewards to its advantages into an `Advantage`.

  Args:
    estimator: Maps shape [n] to shape [n]. It sees only the valid rewards, and at least one.

  Returns:
    An `Advantage` that repeats each episode's value over its tokens, as float32 of shape [T].
    Invalid episodes get 0.
  """

  def one_group(group: Group) -> list[np.ndarray]:
    rewards = np.array([episode.score.total for episode in group], np.float64)  # None is NaN.
    valid = np.isfinite(rewards)
    values = np.zeros_like(rewards)
    if valid.any():
      estimates = np.asarray(estimator(rewards[valid]), np.float64)
      if estimates.shape != (valid.sum(),) or not np.isfinite(estimates).all():
        raise ValueError(
          "An advantage function must return one finite number for each reward, but it turned "
          f"{rewards[valid].tolist()} into {estimates.tolist()}."
        )
      values[valid] = estimates
    return [
      np.full(len(episode.tokens), value, np.float32)
      for episode, value in zip(group, values, strict=True)
    ]

  def advantage(groups: Sequence[Group]) -> list[list[np.ndarray]]:
    return [one_group(group) for group in groups]

  return advantage


def _against_the_group(estimator: Callable[[np.ndarray], np.ndarray]) -> Advantage:
  advantage = group_advantage(estimator)
  vars(advantage).update(baseline=True)  # So that a group of one is warned of.
  return advantage


grpo_advantage, dr_grpo_advantage, rloo_advantage = map(_against_the_group, (grpo, dr_grpo, rloo))
ADVANTAGES = {"grpo": grpo_advantage, "dr_grpo": dr_grpo_advantage, "rloo": rloo_advantage}


def clipped_grpo(*, limit: float = 2.0) -> Advantage:
  """Returns GRPO's advantage clipped to +-`limit`, so that a lone outlier cannot rule its group."""
  if not limit > 0:
    raise ValueError(f"clipped_grpo.limit must be above 0, or inf for no clip, but is {limit}.")
  return _against_the_group(lambda rewards: np.clip(grpo(rewards), -limit, limit))
