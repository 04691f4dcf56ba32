"""GRPO on coding problems, whose unit tests run in a sandbox. See docs/code.md.

  python -m rl_lm.main --config=coding --workdir=runs/coding \
    --config.data.train=mbpp.jsonl@train --config.data.eval=HumanEval.jsonl.gz
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.data.row_function = "coding_task"
  config.rollout.max_new_tokens = 512
  config.reward.name = "code"
  config.code = ConfigDict(dict(partial=False, seconds=5, megabytes=2048, workers=0))
  shrink(config, variant)
  if variant:
    config.data.row_function = "rl_lm.data.coding:sum_as_code"
    config.data.task.eval_examples = 4
    config.rollout.prompts_per_step = 4
    config.rl.steps = 2
  return config
