"""The agent: its weights, how it acts, and one step of training."""

import functools
import math
from typing import Any

import jax
import numpy as np

from rl_lm.agents import network, ppo
from rl_lm.agents.options import PpoOptions
from rl_lm.agents.trajectories import Env, Trajectory, checked_mask, flat, play
from rl_lm.errors import RunError, UserError
from rl_lm.rollout.seeds import Stream

# Training resets an environment with seeds from here up, so every smaller seed is held out.
FIRST_TRAINING_SEED = 2**31


class Agent:
  """An MLP policy over discrete actions, with a value network and their optimizer.

  Each training step starts new episodes and draws its random numbers from (seed, step). So the
  attributes below are the whole state, provided that `reset(seed=...)` decides an episode.

  Attributes:
    params: The weights, as NumPy arrays.
    optimizer_state: Likewise.
    step: How many training steps it has taken.
  """

  def __init__(
    self, observation_size: int, num_actions: int, options: PpoOptions | None = None, seed: int = 0
  ) -> None:
    if min(observation_size, num_actions) < 1:
      raise UserError(
        f"An agent needs at least 1 input and 1 action, not {observation_size} and {num_actions}."
      )
    self.observation_size, self.num_actions, self.seed = observation_size, num_actions, seed
    self.options = options = options or PpoOptions()
    hidden = [options.width] * options.layers
    self.params = network.initial_params(observation_size, hidden, num_actions, seed)
    shapes = jax.eval_shape(ppo.optimizer(options).init, self.params)  # Adam starts at 0.
    self.optimizer_state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    self.step = 0

  def act(self, observation: Any, mask: Any = None, rng: np.random.Generator | None = None) -> int:
    """Returns an allowed action: drawn with `rng`, or without one the most likely."""
    return self._choose(flat(observation), checked_mask(mask, self.num_actions), rng)

  def play(
    self, env: Env, seed: int, *, greedy: bool = False, max_steps: float = math.inf
  ) -> Trajectory:
    """Plays the episode of this seed."""
    rng = None if greedy else np.random.default_rng((self.seed, Stream.AGENT_ACTIONS, seed))
    return play(env, functools.partial(self._choose, rng=rng), self.num_actions, seed, max_steps)

  def train_step(self, env: Env) -> dict[str, float]:
    """Plays `rollout_steps` steps and trains on them. The last episode is cut where they run out.

    Returns:
      Metrics. `reward` is the mean over steps. `episode_return` and `episode_steps` are over the
      episodes that ended, and NaN if none did.
    """
    options, left = self.options, self.options.rollout_steps
    rng = np.random.default_rng((self.seed, Stream.AGENT_TRAINING, self.step))
    played = []
    while left:
      seed = int(rng.integers(FIRST_TRAINING_SEED, 2**32))
      played.append(self.play(env, seed, max_steps=left))
      left -= len(played[-1].actions)
    batch = ppo.transitions(self.params, played, options)
    passes = [rng.permutation(options.rollout_steps) for _ in range(options.epochs)]
    rows = np.reshape(passes, (options.epochs * options.minibatches, -1))
    updated = ppo.update(self.params, self.optimizer_state, batch, rows, options)
    params, state, metrics = jax.device_get(updated)
    if not np.isfinite(metrics["grad_norm"]):
      raise RunError(
        f"The agent's gradient is not finite at step {self.step + 1}. Lower its reward_scale or "
        "its learning_rate."
      )
    self.params, self.optimizer_state, self.step = params, state, self.step + 1
    ended = [t.rewards for t in played if t.terminated or t.truncated]
    return {
      "environment_steps": self.step * options.rollout_steps,
      "reward": float(np.concatenate([t.rewards for t in played]).mean()),
      "episodes": len(ended),
      "episode_return": float(np.mean([r.sum() for r in ended])) if ended else math.nan,
      "episode_steps": float(np.mean([len(r) for r in ended])) if ended else math.nan,
      "allowed_actions": float(batch.mask.sum(axis=1).mean()),
      **{name: float(value) for name, value in metrics.items()},
    }

  def _choose(
    self, observation: np.ndarray, mask: np.ndarray, rng: np.random.Generator | None
  ) -> int:
    if observation.size != self.observation_size:
      raise UserError(
        f"The agent reads {self.observation_size} numbers, but an observation has "
        f"{observation.size}."
      )
    logprobs = network.action_logprobs(self.params, observation, mask)
    # The largest of the log-probs plus Gumbel noise is a draw from their distribution.
    return int(np.argmax(logprobs if rng is None else logprobs + rng.gumbel(size=mask.size)))
