"""Training the agent as a stage of a run, with that stage's checkpoints, logs and resuming."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rl_lm.agents.agent import Agent
from rl_lm.agents.trajectories import Env
from rl_lm.checkpoints.store import Checkpoint
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import UserError
from rl_lm.training.stage import Stage
from rl_lm.types import PyTree


def train_agent(
  agent: Agent,
  stage: Stage,
  env_at: Callable[[int], Env],
  more_metrics: Callable[[], Mapping[str, float]] = dict,
) -> None:
  """Trains a new agent for the stage's steps, from the stage's checkpoint if it has one.

  Args:
    agent: Is changed in place.
    stage: From `job.stage(name, steps)`.
    env_at: Returns the environment for a step, counted from 1. It may always be the same one.
    more_metrics: Is called after each step, and its numbers are logged too.
  """
  with stage.run_state(_AgentState(agent)) as steps:
    for step in steps:
      started = time.perf_counter()
      metrics = agent.train_step(env_at(step))
      stage.log({**metrics, **more_metrics(), "step_seconds": time.perf_counter() - started})


def load_agent(agent: Agent, workdir: str | Path, stage: str = "agent") -> None:
  """Gives a new agent of the same sizes the weights of a stage's newest checkpoint."""
  store = Workdir(workdir).store
  if not (saved := [found for found in store.all() if found.path.parent.name == stage]):
    raise UserError(f"{workdir} has no checkpoint of a stage {stage!r}.")
  _AgentState(agent).restore(store.newest(saved))


class _AgentState:
  """Implements `training.stage.Resumable`."""

  def __init__(self, agent: Agent) -> None:
    self._agent = agent

  @property
  def step(self) -> int:
    return self._agent.step

  def start(self) -> None:
    if self.step:
      raise ValueError(f"A stage starts with a new agent, but this one is at step {self.step}.")

  def restore(self, checkpoint: Checkpoint) -> None:
    agent, trees = self._agent, checkpoint.load(self.trees())
    agent.params, agent.optimizer_state = trees["agent.params"], trees["agent.optimizer"]
    agent.step = checkpoint.record["step"]

  def record(self) -> dict[str, Any]:
    return {"step": self.step, "models": ["agent"]}

  def trees(self) -> dict[str, PyTree]:
    return {"agent.params": self._agent.params, "agent.optimizer": self._agent.optimizer_state}

  def attachments(self) -> dict[str, bytes]:
    return {}
