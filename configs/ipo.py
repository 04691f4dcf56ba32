"""IPO (arXiv 2310.12036) on your own pairs of responses. See docs/preferences.md.

  python -m rl_lm.main --config=ipo --workdir=runs/ipo \
    --config.data.train=pairs.jsonl@train --config.data.eval=pairs.jsonl@test
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"dpo:{variant}" if variant else "dpo").unlock()
  del config.dpo
  config.objective.name = "ipo"
  config.ipo = ConfigDict(dict(beta=0.1, per_token=True))
  return config
