"""Direct RLAIF on your own prompts: GRPO on a judge's rating of each response. See docs/rlaif.md.

  python -m rl_lm.main --config=rlaif_direct --workdir=runs/rlaif_direct \
    --config.data.train=prompts.jsonl@train --config.data.eval=prompts.jsonl@test
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import RUBRIC, judge_section


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.reward.name = "judge"
  model = "scratch" if variant else "Qwen/Qwen3-1.7B"
  config.judge = ConfigDict(judge_section(model=model, rubric=RUBRIC, highest=10))
  config.objective.kl_coefficient = 0.05  # A judge is easier to fool far from the starting model.
  config.eval.correct_at = 0.0  # The middle of the scale.
  return shrink(config, variant)
