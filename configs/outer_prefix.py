"""GRPO with a weak model's prefixes (arXiv 2608.27420), for your own model and data.

  python -m rl_lm.main --config=outer_prefix --workdir=runs/outer_prefix \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl

See docs/outer_prefix.md.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import judge_section


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.recipe = "outer_prefix"
  config.outer_prefix = ConfigDict(
    dict(probability=0.2, temperature=0.4, max_tokens=256, cut="entropy", room=0.25)
  )
  config.weak = ConfigDict(judge_section(model="distilbert/distilgpt2"))
  config.eval.update(samples=8, pass_at=(1, 8))  # The method's gain is in pass@k.
  if variant == "tiny":
    config.weak.model = "scratch"
    config.outer_prefix.step_end = "[ -~]"  # Random bytes have few full stops.
    config.eval.update(samples=1, pass_at=())
  return shrink(config, variant)
