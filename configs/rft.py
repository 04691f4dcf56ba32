"""Rejection-sampling fine-tuning, for your own model and data. See docs/rejection_sampling.md.

  python -m rl_lm.main --config=rft --workdir=runs/rft \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl

Each step samples from the present model, and fine-tunes it on the responses that were right.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.rollout.prompts_per_step = 32
  config.advantage.name = "rejection"
  config.rejection = ConfigDict(dict(accept="correct", threshold=1.0, best=0, unique=True))
  # This loss reads no ratio, and one to the sampler needs no pass for the old log-probs.
  config.objective.update(surrogate="reinforce", ratio_to="sampler")
  config.optimizer.learning_rate = 1e-5
  return shrink(config, variant)
