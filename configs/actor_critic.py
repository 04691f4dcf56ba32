"""Plain actor-critic: one update on each batch, and no clip. See docs/ppo.md.

  python -m rl_lm.main --config=actor_critic --workdir=runs/actor_critic \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

import math

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"ppo:{variant}" if variant else "ppo")
  config.rl.update(minibatches=1, epochs=1)
  config.objective.surrogate = "reinforce"
  config.gae.whiten, config.value_head.clip = False, math.inf
  return config
