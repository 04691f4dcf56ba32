"""RLAIF on your own prompts: a judge labels pairs, then a reward model and PPO. See docs/rlaif.md.

  python -m rl_lm.main --config=rlaif --workdir=runs/rlaif \
    --config.data.train=prompts.jsonl@train --config.data.eval=prompts.jsonl@test
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config, direct = (
    load_config(f"{name}:{variant}" if variant else name).unlock()
    for name in ("rlhf", "rlaif_direct")
  )
  config.recipe, config.judge = "rlaif", direct.judge
  config.rlaif = ConfigDict(dict(pairs=2048, held_out_pairs=128, responses="", **config.rlhf))
  del config.rlhf
  config.data, config.supervised = direct.data, direct.supervised  # Prompts, and not pairs.
  if variant:
    config.rlaif.update(pairs=32, held_out_pairs=32)
  return config
