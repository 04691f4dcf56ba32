"""The policy-gradient objective: ratio x surrogate x mask x reduction + regularisers."""

import math
from collections.abc import Hashable, Mapping

import chex
import jax
import jax.numpy as jnp

from rl_lm.objectives._names import check_name
from rl_lm.objectives.corrections import Correction
from rl_lm.objectives.kl import KL_ESTIMATORS
from rl_lm.objectives.ratios import Ratio, token_ratio, weight_moments
from rl_lm.objectives.reductions import REDUCTIONS
from rl_lm.objectives.segments import episode_mean, episode_sum, last_tokens, tally, weighted_total
from rl_lm.objectives.surrogates import Limits, Surrogate, clipped_surrogate
from rl_lm.objectives.trust_regions import TrustRegion, sampler_log_ratio
from rl_lm.types import Array, Batch, Objective, Tally, TokenStats, needs_reference

_WIDTH = 0.2


def policy_objective(
  *,
  clip_low: float = _WIDTH,
  clip_high: float = _WIDTH,
  ratio_to: str = "old",
  reduction: str = "token_mean",
  kl_coefficient: float = 0.0,
  kl_estimator: str = "weighted_k3",
  entropy_coefficient: float = 0.0,
  trust_region: TrustRegion | None = None,
  ratio: Ratio = token_ratio,
  surrogate: Surrogate = clipped_surrogate,
  correction: Correction | None = None,
  axis_name: Hashable | None = None,
) -> Objective:
  """Returns sum(weight * (surrogate + kl * KL - entropy * H)) over the accepted tokens.

  Args:
    clip_low: The ratio is clipped at 1 - clip_low. Infinity means no clip.
    clip_high: The ratio is clipped at 1 + clip_high. Infinity means no clip.
    ratio_to: The ratio's denominator: `old`, the trainer before it updated on this batch, or
      `sampler`, the probabilities that the tokens were drawn with.
    reduction: A name in `REDUCTIONS`.
    kl_coefficient: The weight of KL(policy || reference). At 0 the term is left out.
    kl_estimator: A name in `KL_ESTIMATORS`.
    entropy_coefficient: The weight of the entropy bonus. At 0 the term is left out.
    trust_region: Drops whole episodes from all three terms. The other weights stay as they are.
    ratio: Makes the ratio from the log-probs.
    surrogate: Makes the token loss from the ratio.
    correction: Makes a weight for each token's surrogate from the old log-probs.
    axis_name: A `pmap` or `shard_map` axis to sum the loss and the metrics over.

  Returns:
    An objective with the coefficients `clip_low`, `clip_high` and, if on, `kl` and `entropy`.
  """
  check_name("ratio_to", ratio_to, ("old", "sampler"))
  check_name("reduction", reduction, REDUCTIONS)
  check_name("kl_estimator", kl_estimator, KL_ESTIMATORS)
  initial = _coefficients(clip_low, clip_high, kl_coefficient, entropy_coefficient)
  if correction and ratio_to == "sampler":
    raise ValueError(
      "With ratio_to=sampler the ratio already covers the gap to the sampler, so a correction "
      "would count it twice. Set ratio_to=old, or unset the correction."
    )
  if not getattr(surrogate, "reads_widths", True) and {clip_low, clip_high} - {_WIDTH, math.inf}:
    raise ValueError(
      f"This surrogate would ignore clip_low={clip_low} and clip_high={clip_high}. Leave both at "
      f"{_WIDTH}. Its own bounds, if it has any, are options such as cispo.cap and capped.cap."
    )
  limits: Limits = getattr(surrogate, "limits", lambda *_: {})

  def loss(
    stats: TokenStats, batch: Batch, coefficients: Mapping[str, jax.Array]
  ) -> tuple[jax.Array, Mapping[str, Tally]]:
    chex.assert_equal_shape([stats.logprob, batch.mask, batch.weight, batch.advantage])
    # What the sampler did not draw has no gap to it, to measure or to mask by.
    drawn = batch._replace(mask=batch.mask & (batch.columns.get("off_policy", 0) == 0))
    accepted = trust_region.accept(stats, drawn) & drawn.mask if trust_region else None
    metrics = _mismatch_metrics(stats, drawn, accepted)
    if accepted is not None:
      batch = batch._replace(mask=accepted | (batch.mask & ~drawn.mask))

    def clean(values: Array) -> jax.Array:
      # Masking only the result is too late, as the backward pass multiplies 0 by NaN.
      return jnp.where(batch.mask, values, 0)

    logprob, advantage = clean(stats.logprob), clean(batch.advantage)
    behaviour = clean(_behaviour_logprob(stats, batch, ratio_to))
    ratios = ratio(logprob, behaviour, batch)
    widths = coefficients["clip_low"], coefficients["clip_high"]
    losses = surrogate(ratios, advantage, logprob, *widths)
    if correction:
      weights, own = correction(behaviour, batch)
      losses, metrics = losses * weights, {**metrics, **own}
    limited = limits(ratios, advantage, *widths)
    if getattr(ratio, "per_episode", False):
      losses, episodes = _counted_once(losses, batch), last_tokens(batch)
      metrics |= {name: tally(episode_mean(x, batch), episodes) for name, x in limited.items()}
      metrics |= weight_moments("ratio", ratios, episodes)
    else:
      metrics |= {name: tally(x, batch.mask) for name, x in limited.items()}

    if "kl" in initial:
      # Whichever ratio the surrogate uses, only the token's own makes this estimate unbiased.
      kl = KL_ESTIMATORS[kl_estimator](
        logprob - clean(batch.columns["reference_logprob"]), token_ratio(logprob, behaviour, batch)
      )
      losses += coefficients["kl"] * kl
      metrics["kl"] = tally(kl, batch.mask)
    if "entropy" in initial:
      losses -= coefficients["entropy"] * clean(stats.entropy)

    result = weighted_total(losses, batch), metrics
    return result if axis_name is None else jax.lax.psum(result, axis_name)

  return Objective(
    loss,
    coefficients=initial,
    reduction=reduction,
    needs_old=ratio_to == "old",
    corrects_sampler=correction is not None,
    needs_reference="kl" in initial or needs_reference(ratio, surrogate, correction),
    needs_sampler_distribution=bool(trust_region and trust_region.needs_sampler_distribution),
    needs_zero_advantages="kl" in initial or "entropy" in initial,
  )


def _coefficients(clip_low: float, clip_high: float, kl: float, entropy: float) -> dict[str, float]:
  widths = {"clip_low": float(clip_low), "clip_high": float(clip_high)}
  for name, width in widths.items():
    if not width >= 0:
      raise ValueError(f"{name} must be at least 0, or inf for no clipping, but is {width}.")
  if not 0 <= kl < math.inf:
    raise ValueError(f"kl_coefficient must be finite and at least 0, but is {kl}.")
  if not math.isfinite(entropy):
    raise ValueError(f"entropy_coefficient must be finite, but is {entropy}.")
  return widths | {
    name: float(value) for name, value in dict(kl=kl, entropy=entropy).items() if value
  }


def _behaviour_logprob(stats: TokenStats, batch: Batch, ratio_to: str) -> Array:
  if ratio_to == "sampler":
    return batch.columns["sampler_logprob"]
  return batch.columns.get("old_logprob", jax.lax.stop_gradient(stats.logprob))


def _counted_once(losses: jax.Array, batch: Batch) -> jax.Array:
  """Every token holds its episode's whole term, but already only its own part of the gradient."""
  value = jax.lax.stop_gradient(losses)
  return value / jnp.maximum(episode_sum(batch.mask, batch), 1) + (losses - value)


def _mismatch_metrics(
  stats: TokenStats, batch: Batch, accepted: jax.Array | None
) -> dict[str, Tally]:
  """Measures how far the policy is from the sampler, and what the trust region made of that."""
  episodes = last_tokens(batch)
  mismatch = jnp.abs(episode_mean(sampler_log_ratio(stats, batch), batch))
  metrics = {"mismatch": tally(mismatch, episodes)}
  if accepted is not None:
    metrics["acceptance"] = tally(accepted, episodes)
    metrics["token_acceptance"] = tally(accepted, batch.mask)
    metrics["accepted_mismatch"] = tally(mismatch, episodes & accepted)
  if stats.sampler_kl is not None:
    metrics["sampler_kl"] = tally(stats.sampler_kl, batch.mask)
  if stats.sampler_tv is not None:
    metrics["sampler_tv"] = tally(stats.sampler_tv, batch.mask)
  return metrics
