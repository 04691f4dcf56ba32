"""RLSF (arXiv 2507.21931) with a reward model and PPO, on prompts alone. See docs/rlsf.md.

  python -m rl_lm.main --config=rlsf --workdir=runs/rlsf \
    --config.data.train=questions.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"ppo:{variant}" if variant else "ppo").unlock()
  config.recipe, config.rollout.collector = "rlsf", "self_reward"
  config.rlsf = ConfigDict(dict(prompts=2048, branches=10, min_gap=0.01, only_extremes=False))
  config.rlsf.update(reward_steps=320, pairs_per_step=32, reward_learning_rate=5e-5)
  config.bradley_terry = load_config("reward_model").bradley_terry
  config.gae.update(discount=0.98, kl_coefficient=0.05)
  config.rollout.temperature, config.optimizer.learning_rate = 0.7, 5e-5
  # One branch is greedy decoding, with the confidence that calibration reads.
  config.eval.update(collector="cot_decoding", figures=("calibration",))
  config.cot_decoding = ConfigDict(dict(branches=1, opening="", closing=""))
  config.cot_decoding.update(cue="\nSo the answer is", answer_tokens=12)
  if variant:
    config.rlsf.update(prompts=16, branches=4, reward_steps=4, pairs_per_step=8)
    config.cot_decoding.cue = ""  # These responses are bare answers.
  else:
    config.model.lora.rank, config.rollout.max_new_tokens = 16, 512
    config.rl.steps = 160  # In each stage, five passes over 2048 prompts.
  return config
