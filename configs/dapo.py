"""DAPO (arXiv 2503.14476), for your own model and data. See docs/dapo.md.

  python -m rl_lm.main --config=dapo --workdir=runs/dapo \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.rl.minibatches = 4  # With one update on a batch, nothing is ever clipped.
  config.objective.update(clip_high=0.28, reduction="token_mean", surrogate="dual_clip")
  config.dual_clip = ConfigDict(dict(cap=10.0))
  config.rollout.collector = "dynamic_sampling"
  config.dynamic_sampling = ConfigDict(dict(rounds=10))
  # Right and wrong are 1 apart here and 2 in the paper, so the length term is halved to match.
  config.reward.name = "math, 0.5*overlong"
  config.overlong = ConfigDict(dict(buffer=0))
  return shrink(config, variant)
