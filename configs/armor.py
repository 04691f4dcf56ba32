"""ARMOR (arXiv 2607.10481): a second stage, after DAPO. See docs/armor.md.

  python -m rl_lm.main --config=armor --workdir=runs/armor --config.model.name=runs/dapo/hf \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("dapo").unlock()
  config.rollout.update(group_size=16, collector="anchors, dynamic_sampling")
  config.anchors = ConfigDict(dict(candidates=4, keep_all_wrong=False))
  config.objective.ratio = "mixed_ratio"
  config.mixed_ratio = ConfigDict(dict(alpha=15 / 16))  # With other groups, set (G - 1) / G.
  config.rl.hooks = ("reset_reference",)
  config.reset_reference = ConfigDict(dict(every=2 if variant else 40, until=0))
  return shrink(config, variant)
