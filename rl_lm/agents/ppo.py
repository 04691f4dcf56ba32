"""PPO (arXiv 1707.06347) for the small agent, from the parts that train language models."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rl_lm.agents import network
from rl_lm.agents.options import PpoOptions
from rl_lm.agents.trajectories import Trajectory
from rl_lm.objectives import bounded_exp, clipped_surrogate, clipped_value_loss, gae, whiten
from rl_lm.objectives.surrogates import clipped_tokens
from rl_lm.types import Array, PyTree


class Transitions(NamedTuple):
  """N steps, ready to train on.

  Attributes:
    observation: Shape [N, inputs].
    mask: The one that the action was drawn under, shape [N, actions]. The others have shape [N].
  """

  observation: Array
  mask: Array
  action: Array
  old_logprob: Array
  advantage: Array
  value_target: Array


def advantages_and_targets(
  trajectory: Trajectory, values: np.ndarray, options: PpoOptions
) -> tuple[np.ndarray, np.ndarray]:
  """Returns GAE and the value targets, given the values of all T + 1 observations."""
  rewards = options.reward_scale * trajectory.rewards
  if not trajectory.terminated:  # What would have followed a cut still counts.
    rewards[-1] += options.discount * values[-1]
  return gae(rewards, values[:-1], options.discount, options.trace_decay)


def transitions(
  params: PyTree, trajectories: Sequence[Trajectory], options: PpoOptions
) -> Transitions:
  """Joins trajectories that `params` played. The advantages are whitened over them all."""
  estimates = [
    advantages_and_targets(t, np.asarray(network.state_values(params, t.observations)), options)
    for t in trajectories
  ]
  advantages, targets = zip(*estimates, strict=True)
  observation = np.concatenate([t.observations[:-1] for t in trajectories])
  mask = np.concatenate([t.masks for t in trajectories])
  action = np.concatenate([t.actions for t in trajectories], dtype=np.int32)
  return Transitions(
    observation,
    mask,
    action,
    old_logprob=network.action_logprobs(params, observation, mask)[np.arange(len(action)), action],
    advantage=np.concatenate(whiten(advantages), dtype=np.float32),
    value_target=np.concatenate(targets, dtype=np.float32),
  )


def loss(
  params: PyTree, batch: Transitions, options: PpoOptions
) -> tuple[jax.Array, dict[str, jax.Array]]:
  """Returns mean(clipped surrogate + c_v (V - target)^2 / 2 - c_e entropy), and metrics."""
  observation, advantage, target = map(
    jnp.asarray, (batch.observation, batch.advantage, batch.value_target)
  )
  logprobs = jnp.asarray(network.action_logprobs(params, observation, batch.mask))
  logprob = jnp.take_along_axis(logprobs, batch.action[:, None], axis=1)[:, 0]
  ratio, widths = bounded_exp(logprob - batch.old_logprob), (options.clip, options.clip)
  value = jnp.asarray(network.state_values(params, observation))
  value_loss = clipped_value_loss(value, value, target, clip=math.inf)
  entropy = network.entropy(logprobs)
  total = (
    clipped_surrogate(ratio, advantage, logprob, *widths)
    + options.value_coefficient * value_loss
    - options.entropy_coefficient * entropy
  )
  metrics = {"loss": total, "value_loss": value_loss, "entropy": entropy, "ratio": ratio}
  metrics |= clipped_tokens(ratio, advantage, *widths)
  return total.mean(), {name: jnp.mean(values) for name, values in metrics.items()}


def optimizer(options: PpoOptions) -> optax.GradientTransformation:
  """Returns Adam on clipped gradients."""
  clip = optax.clip_by_global_norm(options.max_gradient_norm)
  return optax.chain(clip, optax.adam(options.learning_rate, eps=1e-5))


# Full precision, or on an accelerator the first ratio to NumPy's log-probs would not be 1.
@functools.partial(jax.jit, static_argnames="options")
@jax.default_matmul_precision("highest")
def update(
  params: PyTree, state: PyTree, batch: Transitions, rows: Array, options: PpoOptions
) -> tuple[PyTree, PyTree, dict[str, jax.Array]]:
  """Takes an optimizer step on each minibatch in `rows`, shape [updates, minibatch size].

  Returns:
    The weights, the optimizer's state, and the means of the metrics.
  """

  def one(carry: PyTree, chosen: Array) -> tuple[PyTree, dict[str, jax.Array]]:
    params, state = carry
    minibatch = jax.tree.map(lambda column: column[chosen], batch)
    gradient, metrics = jax.grad(loss, has_aux=True)(params, minibatch, options)
    changes, state = optimizer(options).update(gradient, state)
    metrics["grad_norm"] = optax.tree.norm(gradient)
    return (optax.apply_updates(params, changes), state), metrics

  (params, state), metrics = jax.lax.scan(one, (params, state), rows)
  return params, state, jax.tree.map(jnp.mean, metrics)
