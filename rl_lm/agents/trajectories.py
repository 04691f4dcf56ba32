"""Playing an episode through Gymnasium's interface, without importing Gymnasium."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from rl_lm.errors import UserError

# Under this key, an `info` may say which actions are allowed next, as in Gymnasium's Taxi.
ACTION_MASK = "action_mask"


class Env(Protocol):
  """The part of `gymnasium.Env` that is used. Observations are arrays, and actions count from 0."""

  def reset(self, *, seed: int) -> tuple[Any, Mapping[str, Any]]:
    """Starts an episode whose chance comes from `seed`. Returns an observation and an info."""

  def step(self, action: int) -> tuple[Any, Any, bool, bool, Mapping[str, Any]]:
    """Returns the observation, the reward, `terminated`, `truncated` and an info."""


@dataclasses.dataclass(frozen=True)
class Trajectory:
  """One episode of T steps, or its beginning.

  Attributes:
    observations: Flattened, shape [T + 1, inputs]. The last follows the last action.
    masks: The actions that were allowed, shape [T, actions].
    actions: Shape [T].
    rewards: Shape [T].
    terminated: Whether it reached an end after which there is no more reward.
    truncated: Whether the environment stopped it. If neither is true, `max_steps` did.
  """

  observations: np.ndarray
  masks: np.ndarray
  actions: np.ndarray
  rewards: np.ndarray
  terminated: bool
  truncated: bool


def play(
  env: Env,
  act: Callable[[np.ndarray, np.ndarray], int],
  num_actions: int,
  seed: int,
  max_steps: float = math.inf,
) -> Trajectory:
  """Plays one episode, in which `act(observation, mask)` chooses the actions."""
  observation, info = env.reset(seed=seed)
  observations, masks, actions, rewards = [flat(observation)], [], [], []
  terminated = truncated = False
  while not (terminated or truncated):
    masks.append(checked_mask(info.get(ACTION_MASK), num_actions))
    actions.append(act(observations[-1], masks[-1]))
    observation, reward, terminated, truncated, info = env.step(actions[-1])
    if not math.isfinite(reward):
      raise UserError(f"The environment gave the reward {reward} for action {actions[-1]}.")
    observations.append(flat(observation))
    rewards.append(float(reward))
    if len(actions) >= max_steps:
      break
  arrays = np.stack(observations), np.stack(masks), np.array(actions), np.array(rewards)
  return Trajectory(*arrays, bool(terminated), bool(truncated))


def flat(observation: Any) -> np.ndarray:
  """Returns a float32 vector. It is a copy, as an environment may reuse its array."""
  try:
    vector = np.array(observation, np.float32).ravel()
  except (TypeError, ValueError):
    raise UserError(
      f"An observation must be an array of numbers, not {observation!r:.100}. Wrap the "
      "environment in gymnasium.wrappers.FlattenObservation."
    ) from None
  if not np.isfinite(vector).all():
    raise UserError(f"The environment gave an observation that is not finite: {vector}.")
  return vector


def checked_mask(mask: Any, num_actions: int) -> np.ndarray:
  """Returns a boolean copy of shape [actions]. None allows every action."""
  if mask is None:
    return np.ones(num_actions, bool)
  allowed = np.array(mask, bool)
  if allowed.shape != (num_actions,):
    raise UserError(f"An action mask must have shape ({num_actions},), not {allowed.shape}.")
  if not allowed.any():
    raise UserError("An action mask allows no action, but the episode has not ended.")
  return allowed
