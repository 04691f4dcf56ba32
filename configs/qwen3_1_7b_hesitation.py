"""Reinforced Hesitation on Qwen3-1.7B: Knights and Knaves, where a wrong answer costs something.

  python -m rl_lm.main --config=qwen3_1_7b_hesitation --mode=plan
  python -m rl_lm.main --config=qwen3_1_7b_hesitation --workdir=gs://BUCKET/hesitation \
    --distributed --config.reward.error_penalty=1

Planned for a TPU v6e slice of 16 chips; docs/planning.md has the figures. It has been compiled for
that slice, and has not run on one. The settings are the paper's (arXiv 2511.11500), which trains a
model for each penalty in 0, 1, 2, 5, 10 and 20. The puzzles and the wording are our own.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("hesitation_knights:paper")
  config.mesh.update(topology="v6e:4x4", data=1, fsdp=8, tensor=2)
  config.data.update(train="task:knights_knaves", eval="task:knights_knaves")
  config.data.task.update(levels=(5, 6, 7), train_examples=80_000, eval_examples=10_000)
  if not variant:
    return config

  # The small model does sums, and is taught the tags, which take 32 of its tokens.
  config.supervised.abstain_rates = (0.2,)
  config = shrink(config, variant)
  config.model.update(dtype="float32", remat=False)  # Quicker on a CPU.
  config.supervised.update(steps=120, batch_size=6)
  config.rollout.prompts_per_step = 4
  config.data.instruction, config.reward.checker = "", "integer"
  config.rollout.max_new_tokens = 48
  return config
