"""GRPO on reasoning-gym's generated tasks, each with its own verifier. See docs/reasoning_gym.md.

  python -m rl_lm.main --config=reasoning_gym --workdir=runs/gym \
    --config.data.train=task:gym.leg_counting --config.data.eval=task:gym.leg_counting
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink

_SHORT_SUMS = "task:gym.chain_sum(max_terms=2, max_digits=1)"


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.data.train = config.data.eval = "task:gym.chain_sum+gym.leg_counting+gym.spell_backward"
  config.data.task.update(train_examples=1000, eval_examples=120)
  config.data.instruction = "End with your final answer between <answer> and </answer>."
  config.reward.name = "reasoning_gym"
  config.reasoning_gym = ConfigDict(dict(values="binary", seconds=5.0))
  if shrink(config, variant).model.name == "scratch":
    config.data.update(train=_SHORT_SUMS, eval=_SHORT_SUMS, instruction="")
    config.data.task.update(levels=(), train_examples=128, eval_examples=16)
    config.supervised.update(steps=40, batch_size=8)
    config.rollout.max_new_tokens = 4
  return config
