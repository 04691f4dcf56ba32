"""PPO with a value head and GAE, for your own model and data. See docs/ppo.md.

  python -m rl_lm.main --config=ppo --workdir=runs/ppo \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.rollout.update(prompts_per_step=64, group_size=1)  # The critic is the baseline.
  config.rl.update(minibatches=2, epochs=2)
  config.advantage.name, config.objective.critic = "gae", "value_head"
  config.gae = ConfigDict(dict(discount=1.0, trace_decay=0.95, whiten=True, kl_coefficient=0.0))
  config.value_head = ConfigDict(dict(coefficient=0.1, clip=0.2, learning_rate=1e-4))
  return shrink(config, variant)
