"""Importance ratios between the current policy and the one that the data is credited to."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp

from rl_lm.objectives.segments import episode_mean, episode_sum, tally
from rl_lm.types import Array, Batch, Tally

# exp overflows float32 at 89, and an infinity turns even a clipped token's gradient into NaN.
MAX_LOG_RATIO = 20.0

# (current log-prob, behaviour log-prob, batch) -> ratio. Arrays have shape [R, L]. One that
# has the attribute `per_episode` makes a loss that counts once for each episode.
Ratio: TypeAlias = Callable[[jax.Array, jax.Array, Batch], jax.Array]


def bounded_exp(log_ratio: jax.Array) -> jax.Array:
  """Returns exp(min(log_ratio, 20)), whose value and gradient cannot overflow."""
  return jnp.exp(jnp.minimum(log_ratio, MAX_LOG_RATIO))


def token_ratio(logprob: jax.Array, behaviour_logprob: jax.Array, batch: Batch) -> jax.Array:
  """Returns pi / pi_behaviour at each token."""
  del batch
  return bounded_exp(logprob - behaviour_logprob)


def gspo_ratio(logprob: jax.Array, behaviour_logprob: jax.Array, batch: Batch) -> jax.Array:
  """Returns the geometric mean of each episode's token ratios (GSPO, arXiv 2507.18071).

  Each token carries only its own log-prob's gradient. Under `sequence_mean` that adds up to the
  gradient of the geometric mean, and it stays meaningful when advantages differ by token.
  """
  mean = jax.lax.stop_gradient(episode_mean(logprob - behaviour_logprob, batch))
  return bounded_exp(mean + (logprob - jax.lax.stop_gradient(logprob)))


def trajectory_ratio(logprob: jax.Array, behaviour_logprob: jax.Array, batch: Batch) -> jax.Array:
  """Returns the product of each episode's token ratios (TIC-GRPO, arXiv 2508.02833).

  Each token carries only its own log-prob's gradient, so the tokens add up to the product's. With
  all of it on every token, an episode would weigh its length times too much.
  """
  total = jax.lax.stop_gradient(episode_sum(logprob - behaviour_logprob, batch))
  return bounded_exp(total + (logprob - jax.lax.stop_gradient(logprob)))


vars(trajectory_ratio)["per_episode"] = True


def weight_moments(name: str, weights: jax.Array, where: Array) -> dict[str, Tally]:
  """Returns the two metrics from which `effective_shares` works, once they are pooled."""
  return {name: tally(weights, where), f"{name}_squared": tally(weights**2, where)}


def effective_shares(means: Mapping[str, float]) -> dict[str, float]:
  """Returns the effective sample size over the count, (sum w)^2 / (n sum w^2), of each weight."""
  return {
    f"{name}_effective_share": mean**2 / square if square else 0.0
    for name, mean in means.items()
    if (square := means.get(f"{name}_squared")) is not None
  }
