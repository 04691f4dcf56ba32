"""GSPO (arXiv 2507.18071), for your own model and data. See docs/objectives.md.

The geometric mean of a response's token ratios is clipped, within narrow bounds.

  python -m rl_lm.main --config=gspo --workdir=runs/gspo \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.rl.minibatches = 4  # With one update on a batch, every ratio is 1.
  config.objective.update(ratio="gspo", clip_low=3e-4, clip_high=4e-4, reduction="sequence_mean")
  return shrink(config, variant)
