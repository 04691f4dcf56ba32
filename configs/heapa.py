"""GRPO with HeaPA's pool (arXiv 2601.22448), for your own model and data. See docs/heapa.md.

  python -m rl_lm.main --config=heapa --workdir=runs/heapa \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl \
    --config.teacher.url=http://localhost:8000/v1 --config.teacher.model=A_STRONG_MODEL

The teacher's answers become gold answers, and the default one is small enough for a CPU and often
wrong. In `heapa:tiny` the teacher is a script.
"""

import dataclasses

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import judge_section
from rl_lm.recipes.heapa.options import Options


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.rollout.update(source="heapa", group_size=16)
  config.heapa = ConfigDict(dataclasses.asdict(Options()))
  config.teacher = ConfigDict(judge_section(model="HuggingFaceTB/SmolLM2-360M-Instruct"))
  config.recipe = "teach_variants"
  config.teach_variants = ConfigDict(dict(lessons=0.0))
  config = shrink(config, variant)
  if variant:
    config.teacher.model = "scripted_sums"
    config.teach_variants.lessons = 1.0
    config.supervised.batch_size = 12
    # Ten steps score the prompts, and after a refill two draw at the boundary.
    config.data.task.train_examples, config.rl.steps, config.heapa.refill_every = 80, 12, 10
    config.heapa.update(variant_prompt="~{problem}", variant_opening="", variant_tokens=24)
  return config
