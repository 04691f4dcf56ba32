"""A Bradley-Terry reward model from your own pairs of responses. See docs/preferences.md.

  python -m rl_lm.main --config=reward_model --workdir=runs/reward_model \
    --config.data.train=pairs.jsonl@train --config.data.eval=pairs.jsonl@test
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"dpo:{variant}" if variant else "dpo").unlock()
  del config.dpo
  config.recipe, config.objective.name = "train_reward_model", "bradley_terry"
  config.bradley_terry = ConfigDict(dict(margin=0.0, centring=0.01, learning_rate=1e-3))
  config.optimizer.learning_rate = 1e-5
  return config
