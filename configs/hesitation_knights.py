"""Reinforced Hesitation on the published Knights and Knaves puzzles (Xie et al., arXiv 2410.23123).

  python -m rl_lm.main --config=hesitation_knights --workdir=runs/knights \
    --config.data.train='*ppl/train.parquet' --config.data.eval='*ppl/test.parquet'

It has the variants of `hesitation`. docs/hesitation_data.md describes the files.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"hesitation:{variant}" if variant else "hesitation")
  # The column `prompt` has been through one model's chat template.
  config.data.prompt_field = '{quiz} Write "NAME is a knight" or "NAME is a knave" for each.'
  config.data.answer_field = "solution_text"
  if variant != "tiny":  # That does sums: a model of bytes takes minutes to learn to copy names.
    config.reward.checker = "knights_knaves"
    config.rollout.max_new_tokens = max(config.rollout.max_new_tokens, 64)  # Eight people's roles.
  return config
