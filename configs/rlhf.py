"""RLHF from your own pairs: supervised training, a reward model, then PPO. See docs/preferences.md.

  python -m rl_lm.main --config=rlhf --workdir=runs/rlhf \
    --config.data.train=pairs.jsonl@train --config.data.eval=pairs.jsonl@test
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"ppo:{variant}" if variant else "ppo").unlock()
  config.recipe = "rlhf"
  config.rlhf = ConfigDict(dict(reward_steps=100, pairs_per_step=32, reward_learning_rate=1e-5))
  config.bradley_terry = load_config("reward_model").bradley_terry
  config.reward.update(name="reward_model", timeout=0.0)
  config.reward_model = ConfigDict(dict(name="", dtype=""))
  config.gae.kl_coefficient = 0.05
  config.eval.correct_at = 0.0  # Centring puts the pairs' responses at about 0.
  if variant:
    config.supervised.data = config.data.train
    config.data.train = config.data.eval = "task:sum_pairs"
    config.rlhf.update(reward_steps=4, pairs_per_step=8)
  else:
    config.data.row_function = "preference_pair"
    config.supervised.update(steps=100, batch_size=32, target_field="chosen")
    config.rollout.max_new_tokens = 512
  return config
