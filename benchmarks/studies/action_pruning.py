"""A frozen SmolLM2-135M-Instruct as the planner, against masks that need no model.

  python -m benchmarks.studies.action_pruning FOLDER

Every arm is `--config=action_pruning` with another planner, so all take the same environment steps
and updates. The trials share the model's scores, which are most of what a run costs, and test the
agent as it learns.
"""

import functools
import sys
from pathlib import Path

import rl_lm
from rl_lm.commands import models
from rl_lm.evaluation.studies import Figures
from rl_lm.recipes.action_pruning import ActionPruning
from rl_lm.recipes.action_pruning.evaluation import evaluate
from rl_lm.recipes.action_pruning.planners import CONTROLS, ModelPlanner, Planner
from rl_lm.recipes.action_pruning.tasks import load_task

TESTED_AT, TEST_EPISODES = (0, 8, 16, 32), 20


def main(folder: Path) -> None:
  config = rl_lm.load_config("action_pruning")
  options = ActionPruning(**config.action_pruning)
  task = load_task(options.task)
  _, run, encode = models.open_model(config, None)
  run.params["policy"] = models.initial_params(config, run)
  sampled, best = (
    ModelPlanner(run, encode, sample, config.rollout.max_prompt_tokens) for sample in (True, False)
  )
  best.replies = sampled.replies

  def trial(planner: Planner | None, into: Path, seed: int) -> Figures:
    env, test_env = options.pruned(task, planner), options.pruned(task, planner)
    agent, figures = options.new_agent(env, seed), {}
    for step in TESTED_AT:
      while agent.step < step:
        agent.train_step(env)
      found = evaluate(agent, test_env, range(TEST_EPISODES), config)
      figures[f"steps@{step}"] = found["steps"]
    return figures | {
      name: found[name] for name in ("reward", *found["figures"]) if name != "steps"
    }

  planners = {name: make(task) for name, make in CONTROLS.items()}
  planners |= {"model_sampled": sampled, "model_best": best}
  arms = {name: functools.partial(trial, planner) for name, planner in planners.items()}
  print(rl_lm.sweep(config, folder, arms).table())
  print(f"The model scored {sampled.replies.cache_info().currsize} prompts.")


if __name__ == "__main__":
  main(Path(sys.argv[1]))
