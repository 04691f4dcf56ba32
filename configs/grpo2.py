"""GRPO2 (arXiv 2508.02833), for your own model and data. See docs/tic_grpo.md.

TIC-GRPO's comparator: the same cap, on each token's own ratio.

  python -m rl_lm.main --config=grpo2 --workdir=runs/grpo2 \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("tic_grpo").unlock()
  config.objective.ratio = "token"
  return shrink(config, variant)
