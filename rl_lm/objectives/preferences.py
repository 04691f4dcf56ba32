"""Losses on pairs of responses, and the objectives made of them.

The losses take and give one value per pair, shape [B]. In an objective's batch, episodes 2k and
2k + 1 are a pair, side by side in one row. The first one's advantage is p - 1/2, where p is the
chance that it is the better: what `dr_grpo` makes of the scores p and 1 - p.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import TypeAlias

import chex
import jax
import jax.numpy as jnp

from rl_lm.objectives.critic import scalar_head
from rl_lm.objectives.segments import (
  episode_mean,
  episode_sum,
  last_tokens,
  tally,
  weighted_total,
)
from rl_lm.types import Batch, Heads, Objective, Tally, TokenStats

_Scalar: TypeAlias = jax.Array | float
_Coefficients: TypeAlias = Mapping[str, jax.Array]


def bradley_terry_loss(
  chosen: jax.Array, rejected: jax.Array, probability: _Scalar = 1.0
) -> jax.Array:
  """Returns -p * log sigmoid(gap) - (1 - p) * log sigmoid(-gap), for gap = chosen - rejected.

  Args:
    chosen: The preferred response's score.
    rejected: The other one's.
    probability: p, the chance that the label is right, such as a judge's soft verdict.
  """
  chex.assert_equal_shape([chosen, rejected])
  gap = chosen - rejected
  return probability * jax.nn.softplus(-gap) + (1 - probability) * jax.nn.softplus(gap)


def dpo_loss(
  chosen: jax.Array, rejected: jax.Array, beta: _Scalar = 0.1, label_smoothing: float = 0.0
) -> jax.Array:
  """Returns DPO's -log sigmoid(beta * (chosen - rejected)).

  Args:
    chosen: log pi - log pi_reference, summed over the preferred response.
    rejected: The same for the other response.
    beta: The strength of the implied KL penalty.
    label_smoothing: The chance that a label is flipped.
  """
  return bradley_terry_loss(beta * chosen, beta * rejected, 1 - label_smoothing)


def ipo_loss(chosen: jax.Array, rejected: jax.Array, beta: _Scalar = 0.1) -> jax.Array:
  """Returns IPO's (chosen - rejected - 1 / (2 * beta))^2 (arXiv 2310.12036).

  The arguments are those of `dpo_loss`. To match TRL, first divide each by its response's length.
  """
  chex.assert_equal_shape([chosen, rejected])
  return (chosen - rejected - 1 / (2 * beta)) ** 2


def dpo_objective(
  *, beta: float = 0.1, label_smoothing: float = 0.0, axis_name: Hashable | None = None
) -> Objective:
  """Returns the mean of `dpo_loss` over the pairs, with `beta` as a coefficient.

  Args:
    beta: The strength of the implied KL penalty.
    label_smoothing: The chance that a label is flipped.
    axis_name: A `pmap` or `shard_map` axis to sum the loss and the metrics over.
  """
  _check_beta(beta)
  if not 0 <= label_smoothing < 0.5:
    raise ValueError(f"label_smoothing must be at least 0 and below 0.5, but is {label_smoothing}.")
  return _pair_objective(
    lambda stats, batch: episode_sum(_log_ratio(stats, batch), batch),
    lambda better, worse, c: dpo_loss(better, worse, c["beta"], label_smoothing),
    {"beta": beta},
    axis_name,
  )


def ipo_objective(
  *, beta: float = 0.1, per_token: bool = True, axis_name: Hashable | None = None
) -> Objective:
  """Returns the mean of `ipo_loss` over the pairs, with `beta` as a coefficient.

  Args:
    beta: The gap between the log-ratios is pulled to 1 / (2 * beta).
    per_token: Whether each log-ratio is divided by its response's length, as in TRL.
    axis_name: A `pmap` or `shard_map` axis to sum the loss and the metrics over.
  """
  _check_beta(beta)
  reduce = episode_mean if per_token else episode_sum
  return _pair_objective(
    lambda stats, batch: reduce(_log_ratio(stats, batch), batch),
    lambda better, worse, c: ipo_loss(better, worse, c["beta"]),
    {"beta": beta},
    axis_name,
  )


def bradley_terry_objective(
  *,
  margin: float = 0.0,
  centring: float = 0.0,
  learning_rate: float = 1e-4,
  axis_name: Hashable | None = None,
) -> Objective:
  """Returns the mean of -log sigmoid(r1 - r2 - margin) + centring * (r1 + r2)^2 over the pairs.

  A response's score r is the output `value` of a linear head, at its last trained token.

  Args:
    margin: By how much the better response should win.
    centring: The weight of the term that keeps scores near 0. Nothing else fixes their level.
    learning_rate: Of the head alone.
    axis_name: A `pmap` or `shard_map` axis to sum the loss and the metrics over.
  """
  if not (0 <= margin < math.inf and 0 <= centring < math.inf):
    raise ValueError(f"margin and centring must be finite and at least 0: {margin}, {centring}.")

  def scores(stats: TokenStats, batch: Batch) -> jax.Array:
    assert stats.heads is not None
    return stats.heads["value"]

  def pair_loss(better: jax.Array, worse: jax.Array, c: _Coefficients) -> jax.Array:
    return bradley_terry_loss(better - c["margin"], worse) + c["centring"] * (better + worse) ** 2

  objective = _pair_objective(
    scores, pair_loss, {"margin": margin, "centring": centring}, axis_name
  )
  return dataclasses.replace(objective, needs_reference=False, heads=_score_head(learning_rate))


def _score_head(learning_rate: float) -> Heads:
  """The scalar head less its bias, for which transformers' classifiers have no place."""
  head = scalar_head(learning_rate)
  return dataclasses.replace(
    head,
    init=lambda *sizes: {"score": head.init(*sizes)["weight"]},
    apply=lambda own, *inputs: head.apply({"weight": own["score"], "bias": 0.0}, *inputs),
  )


def _pair_objective(
  scores: Callable[[TokenStats, Batch], jax.Array],
  pair_loss: Callable[[jax.Array, jax.Array, _Coefficients], jax.Array],
  initial: Mapping[str, float],
  axis_name: Hashable | None,
) -> Objective:
  """Returns the mean of p * pair_loss(first, second) + (1 - p) * pair_loss(second, first).

  `scores` is read at each episode's last trained token. A pair that lacks one adds nothing.
  """

  def loss(
    stats: TokenStats, batch: Batch, coefficients: _Coefficients
  ) -> tuple[jax.Array, Mapping[str, Tally]]:
    ends, ids = last_tokens(batch), jnp.asarray(batch.layout.episode)
    by_pair = batch._replace(mask=ends, layout=batch.layout._replace(episode=ids // 2))
    # Each pair is worked out in one place: at the end of its first episode.
    here = ends & (ids % 2 == 0) & (episode_sum(ends, by_pair) == 2)
    own = scores(stats, batch)
    first = jnp.where(here, own, 0)
    second = jnp.where(here, episode_sum(jnp.where(ids % 2 == 1, own, 0), by_pair), 0)
    p = jnp.clip(0.5 + jnp.where(here, batch.advantage, 0), 0, 1)
    losses = p * pair_loss(first, second, coefficients)
    losses += (1 - p) * pair_loss(second, first, coefficients)

    scale, decided = coefficients.get("beta", 1.0), here & (p != 0.5)
    chosen = scale * jnp.where(p > 0.5, first, second)
    rejected = scale * jnp.where(p > 0.5, second, first)
    metrics = {
      "accuracy": tally((1 + jnp.sign(chosen - rejected)) / 2, decided),
      "margin": tally(chosen - rejected, decided),
      "reward/chosen": tally(chosen, decided),
      "reward/rejected": tally(rejected, decided),
      "entropy": tally(stats.entropy, batch.mask),
    }
    if "sampler_logprob" not in batch.columns:
      # Replayed pairs always score 1/2 on average, which would say nothing of the best step.
      metrics["reward"] = metrics["accuracy"]
    # The weights are 1 / episodes, and a pair is two.
    result = weighted_total(2 * losses, batch._replace(mask=here)), metrics
    return result if axis_name is None else jax.lax.psum(result, axis_name)

  return Objective(
    loss,
    coefficients={name: float(value) for name, value in initial.items()},
    reduction="sequence_sum",
    needs_old=False,
    needs_reference=True,
    together=2,
  )


def _log_ratio(stats: TokenStats, batch: Batch) -> jax.Array:
  return stats.logprob - batch.columns["reference_logprob"]


def _check_beta(beta: float) -> None:
  if not 0 < beta < math.inf:
    raise ValueError(f"beta must be finite and above 0, but is {beta}.")
