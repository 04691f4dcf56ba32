"""DPO (arXiv 2305.18290) on your own pairs of responses. See docs/preferences.md.

  python -m rl_lm.main --config=dpo --workdir=runs/dpo \
    --config.data.train=pairs.jsonl@train --config.data.eval=pairs.jsonl@test
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"grpo:{variant}" if variant else "grpo").unlock()
  config.rollout.collector, config.eval.collector = "pairs", "compare_pairs"
  config.reward.name, config.advantage.name, config.objective.name = "none", "dr_grpo", "dpo"
  config.dpo = ConfigDict(dict(beta=0.1, label_smoothing=0.0))
  if variant:
    config.supervised.data = config.data.train
    config.data.train = config.data.eval = "task:sum_pairs"
  else:
    config.data.row_function, config.supervised.target_field = "preference_pair", "chosen"
    config.rollout.update(prompts_per_step=32, max_new_tokens=512)
  return config
