"""Advantages from per-token rewards, on the host. Observations are skipped, as if not there."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.objectives.advantages import dr_grpo_advantage
from rl_lm.objectives.returns import discounted_returns, gae, whiten
from rl_lm.types import Episode, Group


@dataclasses.dataclass(frozen=True)
class TokenRewards:
  """Gives each token its own reward: the episode's at the last token, less a KL penalty at each.

  What a reward has assigned to single tokens, in `Score.per_token`, is added.

  Attributes:
    kl_coefficient: The weight of log pi_old - log pi_reference. At 0 no reference is needed.
  """

  kl_coefficient: float = 0.0

  def __post_init__(self) -> None:
    for name, value in vars(self).items():
      if not 0 <= value <= 1 and not (name == "kl_coefficient" and 0 <= value < math.inf):
        limits = "finite and at least 0" if name == "kl_coefficient" else "from 0 to 1"
        raise ValueError(f"{name} must be {limits}, but is {value}.")

  @property
  def needs_reference(self) -> bool:
    return self.kl_coefficient > 0

  def __call__(self, groups: Sequence[Group]) -> list[list[Any]]:
    return _by_token(groups, [self.rewards(e, e.score.total) for e in _episodes(groups)])

  def rewards(self, episode: Episode, total: float | None) -> np.ndarray:
    """Returns a reward for each of the episode's trained tokens."""
    trained, columns = _trained(episode), episode.columns
    rewards = np.zeros(trained.sum())
    if not rewards.size:
      return rewards
    rewards[-1] = total
    if episode.score.per_token is not None:
      rewards += episode.score.per_token[trained]
    if self.kl_coefficient:
      old = columns["old_logprob" if "old_logprob" in columns else "sampler_logprob"]
      rewards -= self.kl_coefficient * (old - columns["reference_logprob"])[trained]
    return rewards


@dataclasses.dataclass(frozen=True)
class Gae(TokenRewards):
  """Generalised advantage estimation from the column `old_value`. It adds `value_target`.

  Attributes:
    discount: Gamma.
    trace_decay: Lambda: 0 is one-step TD, and 1 is the return minus the value.
    whiten: Whether advantages get mean 0 and variance 1 over the batch. The targets never do.
  """

  discount: float = 1.0
  trace_decay: float = 0.95
  whiten: bool = True
  needs_values = True

  def __call__(self, groups: Sequence[Group]) -> list[list[Any]]:
    results = [
      gae(
        self.rewards(episode, episode.score.total),
        episode.columns["old_value"][_trained(episode)],
        self.discount,
        self.trace_decay,
      )
      for episode in _episodes(groups)
    ]
    advantages = [advantage for advantage, _ in results]
    return [
      [{"advantage": a, "value_target": target} for a, target in zip(*pair, strict=True)]
      for pair in zip(
        _by_token(groups, whiten(advantages) if self.whiten else advantages),
        _by_token(groups, [target for _, target in results]),
        strict=True,
      )
    ]


@dataclasses.dataclass(frozen=True)
class ReinforcePlusPlus(TokenRewards):
  """Returns-to-go, whitened over the batch (REINFORCE++, arXiv 2501.03262).

  Attributes:
    discount: Gamma.
    baseline: Whether the group's mean is first taken off each reward.
  """

  discount: float = 1.0
  baseline: bool = False

  def __call__(self, groups: Sequence[Group]) -> list[list[Any]]:
    episodes = _episodes(groups)
    totals = [episode.score.total for episode in episodes]
    if self.baseline:
      totals = [float(a[:1].sum()) for group in dr_grpo_advantage(groups) for a in group]
    rewards = map(self.rewards, episodes, totals)
    return _by_token(groups, whiten([discounted_returns(r, self.discount) for r in rewards]))


def _episodes(groups: Sequence[Group]) -> list[Episode]:
  return [episode for group in groups for episode in group]


def _trained(episode: Episode) -> np.ndarray:
  """An episode without a reward has no trained token, so it enters no statistic."""
  return episode.chosen & (episode.score.total is not None)


def _by_token(groups: Sequence[Group], values: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
  """Spreads each episode's values over its trained tokens, with 0 at the others."""

  def spread(episode: Episode, own: np.ndarray) -> np.ndarray:
    full = np.zeros(len(episode.tokens), np.float32)
    full[_trained(episode)] = own
    return full

  remaining = iter(values)
  return [[spread(episode, next(remaining)) for episode in group] for group in groups]
