"""RLOO, for your own model and data. See docs/objectives.md.

A whole response is one action, and its baseline is the mean reward of the rest of its group.

  python -m rl_lm.main --config=rloo --workdir=runs/rloo \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.advantage.name = "rloo"
  # With one update on a fresh batch this is REINFORCE. Otherwise the response's ratio is clipped.
  config.objective.update(ratio="trajectory", reduction="sequence_sum")
  return shrink(config, variant)
