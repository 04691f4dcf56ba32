"""The main job in small, with no download: ISO-AdamW, Trust Region Masking and a ternary reward.

  python -m rl_lm.main --config=quickstart --workdir=runs/quickstart

A byte-level decoder is shown sums of three numbers of 1 to 3 digits, and masters only the easy
ones. RL teaches it to answer those and to say "I don't know" to the rest, in about two minutes on
two cores. docs/results.md has the figures.
"""

from ml_collections import ConfigDict

from rl_lm.config import default_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = default_config()
  config.model.name = "scratch"
  config.data.train = config.data.eval = "task:sum_of_three"
  config.data.task.eval_examples = 384

  config.supervised.steps = 1200
  config.supervised.batch_size = 48
  # A model from scratch has no sense of its own doubt. This faint slope gives RL one to build on.
  config.supervised.abstain_rates = (0.1, 0.2, 0.3)
  config.supervised.optimizer.update(
    name="muon", learning_rate=1e-2, warmup_steps=20, decay="cosine", weight_decay=0.1
  )

  # Short rows leave few shapes to compile, which is most of the cost at this size.
  config.rl.update(steps=100, minibatches=4, microbatch_tokens=256)
  config.rollout.update(prompts_per_step=16, max_new_tokens=14, max_rows=128)
  config.reward.update(name="ternary", checker="integer")
  # Dividing by a group's spread would undo the meaning of the error penalty.
  config.advantage.name = "dr_grpo"
  config.objective.update(ratio_to="sampler", reduction="constant")
  config.trust_region.criterion = "combined"
  # The best rate of the sweep in docs/iso.md, which has those of the other optimizers too.
  config.optimizer.update(name="iso_adamw", learning_rate=1e-4)

  config.eval.update(samples=4, pass_at=(1, 4), ban_abstention=True)
  config.checkpoint.every = 400
  return shrink(config, variant)
