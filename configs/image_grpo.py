"""Plain GRPO on questions about images, with a vision-language model. See docs/media.md.

  python -m rl_lm.main --config=image_grpo --workdir=runs/images \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo")
  config.model.name = "HuggingFaceTB/SmolVLM-256M-Instruct"
  config.data.image_field = "image"
  config.reward.update(name="binary", checker="exact")
  config.rollout.max_new_tokens = 64
  shrink(config, variant)
  if variant:
    config.media.image_encoder = "scratch"
    config.data.train = config.data.eval = "task:colours"
    config.data.task.update(levels=(4,), train_examples=128)
    config.supervised.update(steps=24, batch_size=8)
    config.rl.steps, config.optimizer.measure_spectrum_every = 2, 0
  return config
