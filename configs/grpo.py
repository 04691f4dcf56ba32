"""Plain GRPO for your own model and data: AdamW, a binary maths reward, no KL and no mask.

  python -m rl_lm.main --config=grpo --workdir=runs/grpo \
    --config.model.name=HuggingFaceTB/SmolLM2-135M-Instruct \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import default_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = default_config()
  config.model.name = "HuggingFaceTB/SmolLM2-135M-Instruct"
  return shrink(config, variant)
