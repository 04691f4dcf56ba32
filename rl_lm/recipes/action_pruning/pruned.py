"""The environment that the agent sees: the task's, with the planner's tactic as its action mask."""

import collections
from typing import Any

import numpy as np

from rl_lm.agents import ACTION_MASK
from rl_lm.agents.trajectories import checked_mask
from rl_lm.errors import UserError
from rl_lm.extras import library
from rl_lm.recipes.action_pruning.planners import Planner, Situation
from rl_lm.recipes.action_pruning.tasks import Info, Task
from rl_lm.rollout.seeds import Stream


class PrunedEnv:
  """Plans when a plan is due, masks the actions, and appends the plan to the observation.

  Args:
    task: The environment and its tactics.
    planner: Picks tactics. With None, nothing is masked.
    plan_steps: The most steps that a plan lasts. Progress or an empty mask ends it sooner.
    escape: The share of plans that allow every valid action, without asking the planner.
    max_steps: Episodes are truncated there, if the task has not ended them.
  """

  def __init__(
    self, task: Task, planner: Planner | None, plan_steps: int, escape: float, max_steps: int
  ) -> None:
    self._task, self._planner = task, planner
    self._spaces = library("gymnasium", "action_pruning").spaces
    self._plan_steps, self._escape, self._max_steps = plan_steps, escape, max_steps
    self.num_actions = int(task.env.action_space.n)
    self.observation_size = self._spaces.flatdim(task.env.observation_space) + len(task.tactics)
    self._steps_under: collections.Counter[tuple[str, ...]] = collections.Counter()

  def reset(self, *, seed: int) -> tuple[np.ndarray, Info]:
    self._rng = np.random.default_rng((seed, Stream.TACTICS))
    self._plan: tuple[str, ...] = ()
    self._steps = self._replan_at = 0
    self._planned_for = ""
    observation, info = self._task.env.reset(seed=seed)
    mask = self._mask(observation, info)
    return self._with_plan(observation), {ACTION_MASK: mask}

  def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
    observation, reward, terminated, truncated, info = self._task.env.step(action)
    self._steps += 1
    self._steps_under[self._plan] += 1
    truncated = truncated or self._steps >= self._max_steps
    mask = None if terminated or truncated else self._mask(observation, info)
    return self._with_plan(observation), reward, terminated, truncated, {ACTION_MASK: mask}

  def take_shares(self) -> dict[str, float]:
    """Returns the share of the steps since the last call under each tactic, and under none."""
    counts, self._steps_under = self._steps_under, collections.Counter()
    under = {
      f"tactic/{name}": sum(count for plan, count in counts.items() if name in plan)
      for name in self._task.tactics
    }
    return {name: n / counts.total() for name, n in {**under, "unpruned": counts[()]}.items()}

  def _mask(self, observation: Any, info: Info) -> np.ndarray:
    if self._planner is None:
      return np.ones(self.num_actions, bool)
    valid = checked_mask(info.get(ACTION_MASK), self.num_actions)
    state = self._task.describe(observation, info)
    if not isinstance(state, str):
      raise UserError(f"A task's describe must return text, but returned {state!r:.100}.")

    def allowed(plan: tuple[str, ...]) -> np.ndarray:
      masks = [self._allowed_by(name, observation, info) for name in plan]
      return valid & np.logical_or.reduce(masks) if plan else valid

    lasts = self._steps < self._replan_at and state == self._planned_for
    if lasts and (mask := allowed(self._plan)).any():
      return mask
    available = tuple(name for name in self._task.tactics if allowed((name,)).any())
    if self._rng.random() < self._escape or not available:
      self._plan = ()
    else:
      situation = Situation(self._prompt(state, available), available, observation, info)
      self._plan = self._planner(situation, self._rng)
    self._replan_at, self._planned_for = self._steps + self._plan_steps, state
    return allowed(self._plan)

  def _allowed_by(self, name: str, observation: Any, info: Info) -> np.ndarray:
    mask = np.asarray(self._task.tactics[name].allows(observation, info), bool)
    if mask.shape != (self.num_actions,):
      raise UserError(
        f"The tactic {name!r} gave a mask of shape {mask.shape}, but the environment has "
        f"{self.num_actions} actions."
      )
    return mask

  def _prompt(self, state: str, available: tuple[str, ...]) -> str:
    tactics = (f"{name}: {self._task.tactics[name].meaning}" for name in available)
    lines = [self._task.goal, "Tactics:", *tactics, state]
    if self._plan:
      progress = "no progress" if state == self._planned_for else "progress"
      lines.append(f"The last tactic, {' and '.join(self._plan)}, made {progress}.")
    return "\n".join([*lines, "Reply with the name of the next tactic."])

  def _with_plan(self, observation: Any) -> np.ndarray:
    seen = self._spaces.flatten(self._task.env.observation_space, observation)
    return np.concatenate([seen, [name in self._plan for name in self._task.tactics]])
