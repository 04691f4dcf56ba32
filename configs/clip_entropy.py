"""Entropy control by clipping (arXiv 2509.26114), for your own data. See docs/clip_entropy.md.

  python -m rl_lm.main --config=clip_entropy --workdir=runs/clip \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl

The variants are the widths `preserving` (the default), `symmetric` and `dapo`; `random`, the
random reward; `target`, the controller; and `tiny`. Join several as in `clip_entropy:target_tiny`.
"""

import math

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.errors import UserError, choose

WIDTHS = {"preserving": (0.15, math.inf), "symmetric": (0.2, 0.2), "dapo": (0.2, 0.28)}


def get_config(variant: str = "") -> ConfigDict:
  words = variant.split("_") if variant else []
  for word in words:
    choose("variant", word, dict.fromkeys([*WIDTHS, "random", "target", "tiny"]))
  if len(presets := [word for word in words if word in WIDTHS]) > 1:
    raise UserError(f"The variant {variant!r} sets the widths twice. Choose one of {presets}.")
  usual = "symmetric" if {"random", "target"} & set(words) else "preserving"

  config = load_config("grpo").unlock()
  config.rl.update(minibatches=4, epochs=2)  # With one update on a batch, nothing is ever clipped.
  config.objective.clip_low, config.objective.clip_high = WIDTHS[presets[0] if presets else usual]
  if "random" in words:
    config.reward.name = "random, 0*math"  # The true grade is logged, and teaches nothing.
    config.random = ConfigDict(dict(distribution="bernoulli", probability=0.5))
  if "target" in words:
    config.rl.hooks = ("target_entropy",)
    config.target_entropy = ConfigDict(
      dict(target=0.0, gain=10.0, integral_gain=0.5, narrowest=0.02, widest=2.0)
    )
  return shrink(config, "tiny" if "tiny" in words else "")
