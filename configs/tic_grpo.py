"""TIC-GRPO (arXiv 2508.02833), for your own model and data. See docs/tic_grpo.md.

One ratio for the whole response, capped from above.

  python -m rl_lm.main --config=tic_grpo --workdir=runs/tic_grpo \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.rl.minibatches = 4  # With one update on a batch, every ratio is 1.
  config.advantage.name = "dr_grpo"
  config.objective.update(ratio="trajectory", surrogate="capped")
  config.capped = ConfigDict(dict(cap=1.28, keep_gradient=False))
  return shrink(config, variant)
