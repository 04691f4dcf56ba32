"""Trust Region Masking (arXiv 2512.23075): drop episodes on which policy and sampler disagree."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rl_lm.objectives._names import check_name
from rl_lm.objectives.kl import k2, k3
from rl_lm.objectives.segments import episode_mean, episode_sum, tokens_left
from rl_lm.types import Batch, TokenStats


@dataclasses.dataclass(frozen=True)
class TrustRegion:
  """A rule that keeps or drops whole episodes.

  Attributes:
    accept: Returns True on the trained tokens of the episodes to keep, shape [R, L].
    needs_sampler_distribution: Whether `accept` reads `sampler_kl` or `sampler_tv`.
  """

  accept: Callable[[TokenStats, Batch], jax.Array]
  needs_sampler_distribution: bool = False


class Criterion(NamedTuple):
  """Scores that must not exceed their thresholds.

  Attributes:
    scores: (stats, batch, **constants) -> for each threshold's name, a score of shape [R, L].
    thresholds: The thresholds that it uses, with their defaults.
    constants: The other options that it uses, with their defaults.
    exact: Whether it compares whole distributions, rather than the sampled token's probability.
  """

  scores: Callable[..., dict[str, jax.Array]]
  thresholds: dict[str, float]
  constants: dict[str, float]
  exact: bool = False


def sampler_log_ratio(stats: TokenStats, batch: Batch) -> jax.Array:
  """Returns log pi - log pi_sampler as a constant, shape [R, L]."""
  return jax.lax.stop_gradient(stats.logprob - batch.columns["sampler_logprob"])


def _exact(stats: TokenStats, batch: Batch) -> dict[str, jax.Array]:
  if stats.sampler_kl is None:
    raise ValueError("An exact criterion needs stats.sampler_kl. Supply it, or use a sampled one.")
  kl = stats.sampler_kl
  return {"max_threshold": kl, "mean_threshold": episode_mean(kl, batch)}


def _sampled(stats: TokenStats, batch: Batch) -> dict[str, jax.Array]:
  d = -sampler_log_ratio(stats, batch)  # The sampler drew the token, so it is p in KL(p || q).
  return {"max_threshold": k2(d), "mean_threshold": episode_mean(k3(d), batch)}


def _ratio_error(stats: TokenStats, batch: Batch) -> jax.Array:
  return jnp.abs(jnp.expm1(sampler_log_ratio(stats, batch)))


def _ser(stats: TokenStats, batch: Batch) -> dict[str, jax.Array]:
  return {"mean_threshold": episode_mean(_ratio_error(stats, batch), batch)}


def _ln_trm(stats: TokenStats, batch: Batch, max_tv: float, max_kl: float) -> dict[str, jax.Array]:
  left = tokens_left(batch)
  weight = jnp.minimum(1, jnp.minimum(left * max_tv, jnp.sqrt(left * max_kl / 2)))
  # The last token weighs 0, which leaves a one-token episode without any weight.
  weight = jnp.where(episode_sum(weight, batch) > 0, weight, 1)
  total = episode_sum(weight * _ratio_error(stats, batch), batch)
  return {"mean_threshold": total / jnp.where(batch.mask, episode_sum(weight, batch), 1)}


_MAX = {"max_threshold": 0.05}
_AVG = {"mean_threshold": 0.001}
_COMBINED = {"max_threshold": 0.1, "mean_threshold": 0.002}

CRITERIA: dict[str, Criterion] = {
  "max": Criterion(_exact, _MAX, {}, exact=True),
  "avg": Criterion(_exact, _AVG, {}, exact=True),
  "combined": Criterion(_exact, _COMBINED, {}, exact=True),
  "sampled_max": Criterion(_sampled, _MAX, {}),
  "sampled_avg": Criterion(_sampled, _AVG, {}),
  "sampled_combined": Criterion(_sampled, _COMBINED, {}),
  "ser": Criterion(_ser, {"mean_threshold": 0.05}, {}),
  "ln_trm": Criterion(_ln_trm, {"mean_threshold": 0.05}, {"max_tv": 5e-3, "max_kl": 1e-4}),
}


def trust_region(
  criterion: str,
  *,
  max_threshold: float | None = None,
  mean_threshold: float | None = None,
  max_tv: float | None = None,
  max_kl: float | None = None,
) -> TrustRegion:
  """Returns the mask for one of the paper's criteria. An option left None takes its default.

  Args:
    criterion: A name in `CRITERIA`.
    max_threshold: The limit on the divergence at any one token.
    mean_threshold: The limit on an episode's mean divergence.
    max_tv: The epsilon in `ln_trm`'s weights, min(1, n * epsilon, sqrt(n * delta / 2)) for a
      token with n more to follow.
    max_kl: The delta in those weights.

  Raises:
    ValueError: If an option is not positive, or the criterion does not use it.
  """
  check_name("criterion", criterion, CRITERIA)
  rule = CRITERIA[criterion]
  options = rule.thresholds | rule.constants
  given = dict(
    max_threshold=max_threshold, mean_threshold=mean_threshold, max_tv=max_tv, max_kl=max_kl
  )
  for name, value in given.items():
    if value is None:
      continue
    if name not in options:
      raise ValueError(f"Criterion {criterion!r} does not use {name}, only {', '.join(options)}.")
    if not value > 0:
      raise ValueError(f"{name} must be above 0, but is {value}.")
    options[name] = value

  def accept(stats: TokenStats, batch: Batch) -> jax.Array:
    scores = rule.scores(stats, batch, **{name: options[name] for name in rule.constants})
    # NaN fails the comparison. Counting failures keeps that, where a maximum might lose the NaN.
    within = jnp.stack([scores[name] <= options[name] for name in rule.thresholds]).all(axis=0)
    return (episode_sum(~within, batch) == 0) & batch.mask

  return TrustRegion(accept, needs_sampler_distribution=rule.exact)
