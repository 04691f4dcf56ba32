"""CISPO, for your own model and data. See docs/objectives.md.

The ratio is a capped, constant weight on REINFORCE, so every token keeps a gradient.

  python -m rl_lm.main --config=cispo --workdir=runs/cispo \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.rl.minibatches = 4  # With one update on a batch, every ratio is 1.
  config.objective.surrogate = "cispo"
  config.cispo = ConfigDict(dict(cap=5.0, floor=0.0))
  return shrink(config, variant)
