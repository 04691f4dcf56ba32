"""Dr.GRPO (arXiv 2503.20783), for your own model and data. See docs/objectives.md.

GRPO that divides neither by a group's deviation nor by a response's length.

  python -m rl_lm.main --config=dr_grpo --workdir=runs/dr_grpo \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.advantage.name, config.objective.reduction = "dr_grpo", "constant"
  return shrink(config, variant)
