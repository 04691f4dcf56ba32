"""Value heads: PPO's critic, and ILQL (arXiv 2206.11871). Losses are per token."""

import chex
import jax
import jax.numpy as jnp

from rl_lm.types import NO_ID, Array, Batch


def clipped_value_loss(
  value: jax.Array, old_value: jax.Array, target: jax.Array, clip: float = 0.2
) -> jax.Array:
  """Returns max((V - target)^2, (clip(V, V_old - clip, V_old + clip) - target)^2) / 2."""
  chex.assert_equal_shape([value, old_value, target])
  old_value, target = jax.lax.stop_gradient((old_value, target))
  clipped = jnp.clip(value, old_value - clip, old_value + clip)
  return jnp.maximum((value - target) ** 2, (clipped - target) ** 2) / 2


def expectile_loss(
  value: jax.Array, target: jax.Array, expectile: jax.Array | float = 0.7
) -> jax.Array:
  """Returns w * u^2 for u = target - V, where w is `expectile` if u >= 0, else 1 - `expectile`."""
  chex.assert_equal_shape([value, target])
  error = jax.lax.stop_gradient(target) - value
  return jnp.where(error >= 0, expectile, 1 - expectile) * error**2


def next_values(values: Array, batch: Batch) -> jax.Array:
  """Returns the value at the episode's next trained token, or 0 after its last. Shape [R, L].

  Observations are stepped over: the next state is the one in which the policy next chooses.
  """
  chex.assert_equal_shape([values, batch.mask, batch.layout.episode])
  length = batch.mask.shape[1]
  trained = jnp.where(batch.mask, jnp.arange(length), length)
  following = jnp.roll(jax.lax.cummin(trained, axis=1, reverse=True), -1, 1).at[:, -1].set(length)

  def at_following(x: Array, beyond: int) -> jax.Array:
    return jnp.take_along_axis(x, following, axis=1, mode="fill", fill_value=beyond)

  goes_on = batch.mask & (at_following(batch.layout.episode, NO_ID) == batch.layout.episode)
  return jnp.where(goes_on, at_following(values, 0), 0)


def q_targets(
  rewards: Array,
  values: Array,
  batch: Batch,
  discount: jax.Array | float,
  trace_decay: jax.Array | float | None = None,
) -> jax.Array:
  """Returns r + discount * V(s') as a constant, shape [R, L].

  With a `trace_decay`, that share of V(s') gives way to the next token's target: a lambda-return.
  """
  rewards, after = jnp.where(batch.mask, rewards, 0), next_values(values, batch)
  if trace_decay is None:
    return jax.lax.stop_gradient(rewards + discount * after)
  own = rewards + discount * (1 - trace_decay) * after
  goes_on = next_values(jnp.ones(batch.mask.shape), batch)
  passed = jnp.where(batch.mask, discount * trace_decay * goes_on, 1)

  def step(later: jax.Array, here: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return (here[0] + here[1] * later,) * 2

  _, targets = jax.lax.scan(step, 0 * own[:, 0], (own.T, passed.T), reverse=True)
  return jax.lax.stop_gradient(jnp.where(batch.mask, targets.T, 0))


def ilql_logits(
  logits: jax.Array, q: jax.Array, value: jax.Array, beta: jax.Array | float
) -> jax.Array:
  """Returns the logits to decode from, log pi_behaviour + beta * (Q - V).

  Args:
    logits: The behaviour model's logits, shape [..., vocabulary].
    q: The minimum over the target Q heads, shape [..., vocabulary].
    value: The state's value, shape [...].
    beta: How far to lean towards tokens of high value.
  """
  chex.assert_equal_shape([logits, q])
  chex.assert_shape(value, q.shape[:-1])
  return jax.nn.log_softmax(logits) + beta * (q - value[..., None])
