"""Reinforced Hesitation on medical multiple choice: MedQA, and CRAFT-MD as an unseen set.

  python -m rl_lm.main --config=hesitation_medical --workdir=runs/medical \
    --config.data.train=all_dev_good.jsonl@train \
    --config.data.eval=medqa=all_dev_good.jsonl@test,craft_md=all_craft_md.jsonl

The files are MediQ's (Li et al.). It has the variants of `hesitation`. docs/hesitation_data.md
describes the files.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"hesitation:{variant}" if variant else "hesitation")
  config.data.row_function = "multiple_choice"
  config.data.prompt_field = "{context}\n{question}\n{options}\nAnswer with one letter."
  config.reward.checker = "choice"
  if variant == "tiny":
    config.data.update(train="task:sum_choices", eval="task:sum_choices", row_function="")
  else:
    config.rollout.max_prompt_tokens = 768
  return config
