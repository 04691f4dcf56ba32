"""REINFORCE++ (arXiv 2501.03262): PPO with the batch's mean in place of a critic. See docs/ppo.md.

  python -m rl_lm.main --config=reinforce_pp --workdir=runs/reinforce_pp \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.rollout.update(prompts_per_step=64, group_size=1)
  config.rl.minibatches = 4
  config.advantage.name = "reinforce_pp"
  config.reinforce_pp = ConfigDict(dict(discount=1.0, baseline=False, kl_coefficient=0.001))
  return shrink(config, variant)
