"""The section `action_pruning` of a config."""

import dataclasses

from rl_lm.agents import Agent, PpoOptions
from rl_lm.errors import choose
from rl_lm.options import check_at_least, check_within
from rl_lm.recipes.action_pruning.planners import CONTROLS, Planner
from rl_lm.recipes.action_pruning.pruned import PrunedEnv
from rl_lm.recipes.action_pruning.tasks import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class PruningOptions(PpoOptions):
  """The agent's options, and those of the planning round it. `PrunedEnv` explains the rest.

  Attributes:
    task: `nasim/SCENARIO`, or a function that returns a `Task`.
    planner: `model`, or the name of a control.
    sample: Whether the model's tactic is drawn by its scores. Otherwise the best is taken.
    steps: The agent's training steps.
    test_episodes: How many held-out episodes are played in an evaluation.
  """

  task: str = "nasim/small"
  planner: str = "model"
  sample: bool = True
  plan_steps: int = 5
  escape: float = 0.05
  max_episode_steps: int = 10_000
  steps: int = 100
  test_episodes: int = 50

  def __post_init__(self) -> None:
    super().__post_init__()
    choose("action_pruning.planner", self.planner, dict.fromkeys(["model", *CONTROLS]))
    for name in ("plan_steps", "max_episode_steps", "steps", "test_episodes"):
      check_at_least(1, "action_pruning", **{name: getattr(self, name)})
    check_within(0, 1, "action_pruning", escape=self.escape)

  def pruned(self, task: Task, planner: Planner | None) -> PrunedEnv:
    """Returns the task as the agent sees it under this planner."""
    return PrunedEnv(task, planner, self.plan_steps, self.escape, self.max_episode_steps)

  def new_agent(self, env: PrunedEnv, seed: int) -> Agent:
    """Returns an untrained one. It gets only its own options, so runs share their programs."""
    own = {field.name: getattr(self, field.name) for field in dataclasses.fields(PpoOptions)}
    return Agent(env.observation_size, env.num_actions, PpoOptions(**own), seed)
