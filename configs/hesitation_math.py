"""Reinforced Hesitation on levels 4 and 5 of MATH (Hendrycks et al.).

  python -m rl_lm.main --config=hesitation_math --workdir=runs/math \
    --config.data.train=math_train.parquet --config.data.eval=math500_test.jsonl

It has the variants of `hesitation`. docs/hesitation_data.md describes the files.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"hesitation:{variant}" if variant else "hesitation")
  config.data.filter = "" if variant == "tiny" else "level>=4"
  # Copies in verl's layout hold a chat, and the others a bare problem. All are asked alike.
  config.data.row_function = "bare_prompt"
  return config
