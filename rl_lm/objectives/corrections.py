"""Weights that make up for the gap between the sampler and the trainer's old policy."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp

from rl_lm.objectives._names import check_name
from rl_lm.objectives.ratios import bounded_exp, weight_moments
from rl_lm.objectives.segments import episode_sum, last_tokens, tally
from rl_lm.types import Batch, Tally

# (old log-prob, batch) -> (a constant weight for each token's surrogate, metrics).
Correction: TypeAlias = Callable[[jax.Array, Batch], tuple[jax.Array, Mapping[str, Tally]]]


def truncated_importance(
  *, cap: float = 2.0, floor: float = 0.0, level: str = "token", outside: str = "truncate"
) -> Correction:
  """Returns truncated importance sampling, with the weight w = pi_old / pi_sampler.

  An episode marked in the column `off_policy` keeps the weight 1. It was written by something
  else on purpose, and its method has its own way to weigh it.

  Args:
    cap: The largest weight. Infinity means no cap.
    floor: The smallest weight.
    level: `token`, or `sequence` to give every token the product of its episode's weights.
    outside: What becomes of a weight beyond those bounds: `truncate` moves it to the bound, and
      `zero` drops its tokens.
  """
  check_name("level", level, ("token", "sequence"))
  check_name("outside", outside, ("truncate", "zero"))
  if not 0 <= floor <= 1 <= cap:
    raise ValueError(
      f"floor and cap bound the weight itself, so 0 <= floor <= 1 <= cap. They are {floor}, {cap}."
    )

  def correction(old_logprob: jax.Array, batch: Batch) -> tuple[jax.Array, Mapping[str, Tally]]:
    sampled = jnp.asarray(batch.mask)
    if "off_policy" in batch.columns:
      sampled &= batch.columns["off_policy"] == 0
    log_weight = jnp.where(sampled, old_logprob - batch.columns["sampler_logprob"], 0)
    if level == "sequence":
      log_weight, sampled = episode_sum(log_weight, batch), sampled & last_tokens(batch)
    weight = jax.lax.stop_gradient(bounded_exp(log_weight))
    beyond = (weight < floor) | (weight > cap)
    weight = jnp.where(beyond, 0, weight) if outside == "zero" else jnp.clip(weight, floor, cap)
    metrics = {"importance_truncated_fraction": tally(beyond, sampled)}
    return weight, metrics | weight_moments("importance_weight", weight, sampled)

  return correction
