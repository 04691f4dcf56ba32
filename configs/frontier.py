"""Reinforced Hesitation in small, with no download: one model for each error penalty.

  python -m rl_lm.main --mode=frontier --config=frontier --workdir=runs/frontier

A byte-level decoder counts the letter `a` in words of 5 to 80 letters, and errs more the longer the
word. The higher the penalty, the shorter the words at which RL teaches it to say "I don't know".
The six models take under three minutes on one core. docs/hesitation.md has the figures.
"""

from ml_collections import ConfigDict

from rl_lm.config import default_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = default_config()
  config.model.name = "scratch"
  config.model.scratch.update(width=32, heads=2)
  config.data.train = config.data.eval = "task:counting"
  config.data.task.update(train_examples=10_000, eval_examples=500)

  # Stopped early, so that its accuracies straddle the penalties' thresholds.
  config.supervised.update(steps=450, batch_size=24)
  # A model from scratch has no sense of its own doubt. This faint slope gives RL one to build on.
  config.supervised.abstain_rates = (0.1, 0.13, 0.17, 0.2, 0.23, 0.27, 0.3)
  config.supervised.optimizer.update(
    name="muon", learning_rate=1e-2, warmup_steps=20, decay="cosine", b2=0.9, weight_decay=0.1
  )

  config.rl.update(steps=200, microbatch_tokens=256)
  config.rollout.update(prompts_per_step=16, max_new_tokens=14, max_rows=128)
  config.reward.update(name="ternary", checker="integer")
  # Dividing by a group's spread would undo the meaning of the error penalty.
  config.advantage.name = "dr_grpo"
  config.objective.reduction = "constant"
  # A high penalty first overshoots into abstention. Adam must forget those large gradients to
  # follow the small ones that lead back. The decay quiets the last steps, whose noise can
  # outweigh the gap between two penalties.
  config.optimizer.update(learning_rate=7e-4, decay="linear", b2=0.99, measure_spectrum_every=0)

  config.eval.samples = 4
  config.checkpoint.every = 500
  shrink(config, variant)
  if variant:
    config.data.train = config.data.eval = "task:counting"
    config.data.task.levels = (5, 20)
    config.supervised.update(steps=100, abstain_rates=(0.2, 0.4))
    config.supervised.optimizer.learning_rate = 2e-2
  return config
