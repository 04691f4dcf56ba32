"""Runs all three stages of `action_pruning` on SmolLM2-135M-Instruct and NASim's `tiny`.

  python -m benchmarks.action_pruning_check FOLDER

The planner is fitted to the rule, prunes for the agent, and is then refined by GRPO. This shows
that the mechanism works on a real model, and says nothing about what it learns.
"""

import sys
from pathlib import Path

import rl_lm
from rl_lm.config import changed
from rl_lm.evaluation.studies import read_metric

KEYS = {
  "action_pruning": {"task": "nasim/tiny", "steps": 4, "rollout_steps": 256, "test_episodes": 20},
  "model.lora.rank": 8,
  "supervised": {"steps": 4, "batch_size": 2},
  "supervised.optimizer": {"learning_rate": 5e-4, "warmup_steps": 0},
  "rollout": {"prompts_per_step": 4, "group_size": 8},
  "optimizer.learning_rate": 1e-4,
  "rl": {"steps": 3, "microbatch_tokens": 256},
  "checkpoint.every": 0,
}
SHOWN = {
  "supervised": ("loss", "grad_norm"),
  "agent": ("grad_norm", "episode_steps", "allowed_actions", "tactic/enter", "tactic/expand"),
  "": ("grad_norm", "entropy", "flat_groups"),
}


def main(folder: Path) -> None:
  rl_lm.train(changed(rl_lm.load_config("action_pruning"), KEYS), folder)
  for stage, metrics in SHOWN.items():
    for metric in metrics:
      values = read_metric(folder / stage, metric).values()
      print(stage or "rl", metric, [round(value, 3) for value in values])
    norms = read_metric(folder / stage, "grad_norm").values()
    assert norms and all(norms), f"A step of {stage or 'rl'} had no gradient."
  allowed = read_metric(folder / "agent", "allowed_actions").values()
  assert max(allowed) < 6, "The tactics left as many actions as one node has."


if __name__ == "__main__":
  main(Path(sys.argv[1]))
