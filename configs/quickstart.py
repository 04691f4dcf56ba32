"""The main job in small, with no download: ISO-AdamW, Trust Region Masking and a ternary reward.

  python -m rl_lm.main --config=quickstart --workdir=runs/quickstart

A byte-level decoder learns to multiply a number of 2 to 5 digits by one digit. RL then teaches it
to answer where it is right and to say "I don't know" elsewhere. docs/results.md has the figures.
"""

from ml_collections import ConfigDict

from rl_lm.config import default_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = default_config()
  config.model.name = "scratch"
  config.data.train = config.data.eval = "task:multiplication"
  config.data.task.eval_examples = 512

  config.supervised.steps = 600
  config.supervised.batch_size = 64
  # A model from scratch has no sense of its own doubt. This faint slope gives RL one to build on.
  config.supervised.abstain_rates = (0.1, 0.2, 0.3, 0.4)
  config.supervised.optimizer.update(learning_rate=3e-3, warmup_steps=20, decay="cosine")

  config.rl.steps = 100
  config.rl.minibatches = 2
  config.rollout.update(prompts_per_step=16, max_new_tokens=14, max_rows=128)
  config.reward.update(name="ternary", checker="integer")
  # Dividing by a group's spread would undo the meaning of the error penalty.
  config.advantage.name = "dr_grpo"
  config.objective.update(ratio_to="sampler", reduction="constant")
  config.trust_region.criterion = "max"
  config.optimizer.update(name="iso_adamw", learning_rate=1e-4)

  config.eval.update(samples=4, pass_at=(1, 4), ban_abstention=True)
  config.checkpoint.every = 200
  return shrink(config, variant)
