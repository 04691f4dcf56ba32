"""OPQE's control: PPO on new queries, which are searched in place of the old. See docs/opqe.md.

  python -m rl_lm.main --config=query_rewriting --workdir=runs/rewriting \
    --config.data.train=collection:scifact@train --config.data.eval=collection:scifact@test
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"opqe:{variant}" if variant else "opqe")
  config.retrieval.keep_query = False
  config.data.instruction = config.data.instruction.replace(
    load_config("opqe").data.instruction,
    "Rewrite this query for a search engine. Do not answer it.",
  )
  return config
