"""A language model picks a tactic, which prunes the actions of a small PPO agent.

docs/action_pruning.md describes the method, and how to bring your own environment.
"""

import dataclasses
import functools
from typing import Any

from ml_collections import ConfigDict

from rl_lm.agents import Agent
from rl_lm.agents.stage import train_agent
from rl_lm.checkpoints import files
from rl_lm.errors import UserError
from rl_lm.recipes.action_pruning.evaluation import evaluate
from rl_lm.recipes.action_pruning.options import PruningOptions
from rl_lm.recipes.action_pruning.planners import CONTROLS, ModelPlanner, rule_planner
from rl_lm.recipes.action_pruning.pruned import PrunedEnv
from rl_lm.recipes.action_pruning.tasks import Tactic, Task, load_task
from rl_lm.recipes.action_pruning.teaching import Branches, demonstrations
from rl_lm.recipes.rlvr import warm_start
from rl_lm.rollout.seams import Handle
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl
from rl_lm.types import Example

__all__ = ["ActionPruning", "Tactic", "Task"]

_UNREAD_KEYS = (
  *("data.train", "data.eval", "data.validation", "supervised.data"),
  *("rollout.collector", "rollout.environment"),
)


class ActionPruning(PruningOptions):
  """The recipe: fit the planner to a rule, train the agent under it, then refine it by RL.

  The first and the last are left out while `supervised.steps` and `rl.steps` are 0.
  """

  makes_examples = True
  warm_start_keys = ("action_pruning.",)

  def __call__(self, job: Job) -> dict[str, Any]:
    config = job.config
    self._check(config)
    task = load_task(self.task)
    pruned = functools.partial(self.pruned, task)
    agent, untrained = (self.new_agent(pruned(None), config.seed) for _ in range(2))

    def model(run: Handle, sample: bool = self.sample) -> ModelPlanner:
      return ModelPlanner(run, job.encode, sample, config.rollout.max_prompt_tokens)

    if count := config.supervised.steps * config.supervised.batch_size:
      shown = demonstrations(rule_planner(task), untrained, pruned, count)
      job = dataclasses.replace(job, demonstrations=shown)
    env = pruned(model(job.run) if self.planner == "model" else CONTROLS[self.planner](task))
    warm_start(job)
    train_agent(agent, job.stage("agent", self.steps), lambda _: env, env.take_shares)
    before = self._tested(job, untrained, env, "untrained-0")
    after = self._tested(job, agent, env, "trained-0")

    job.run.step = 0
    if steps := config.rl.steps:
      sampling = functools.partial(model, sample=True)
      collector = Branches(agent, pruned, sampling, config.rollout.group_size)
      method = job.method_on([Example("a choice of tactics", "")])
      train_rl(
        job.run, job.stage("rl", steps), dataclasses.replace(method, collector=collector), config
      )
      after = self._tested(job, agent, pruned(model(job.run)), f"trained-{steps}")
    job.finish()
    figures = {name: after[name] for name in ("reward", "steps", "terminated", "allowed_actions")}
    files.write_json(job.workdir.path / "figures.json", figures)
    job.workdir.write_results(results := {"before": before, "after": after})
    return results

  def _check(self, config: ConfigDict) -> None:
    for key in _UNREAD_KEYS:
      if config[key]:
        raise UserError(f"Action pruning plays action_pruning.task, and ignores {key}. Unset it.")
    if self.planner != "model" and (config.supervised.steps or config.rl.steps):
      raise UserError(
        f"With action_pruning.planner={self.planner} the model plans nothing, so training it is "
        "of no use. Set supervised.steps and rl.steps to 0."
      )

  def _tested(self, job: Job, agent: Agent, env: PrunedEnv, name: str) -> dict[str, Any]:
    """Returns the results on the held-out episodes, which a resumed run does not play again."""
    path = job.workdir.evaluations / f"{name}.json"
    if not files.exists(path):
      summary = evaluate(agent, env, range(self.test_episodes), job.config)
      files.write_json(path, {**summary, "sets": {self.task: summary}})
    return files.read_json(path)
