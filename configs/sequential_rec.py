"""Recommendation as sequential decisions, with a simulated user. See docs/sequential_rec.md.

  python -m rl_lm.main --config=sequential_rec --workdir=runs/sequential_rec \
    --config.visit.catalog=items.jsonl \
    --config.data.train=interactions.csv@train --config.data.eval=interactions.csv@test
"""

import dataclasses

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.recipes.gr2.semantic_ids import IdOptions
from rl_lm.recipes.sequential_rec.visit import VisitOptions


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.visit = ConfigDict(dataclasses.asdict(VisitOptions()))
  config.semantic_ids = ConfigDict(dict(file="", levels=IdOptions.levels, codes=IdOptions.codes))
  config.data.row_function = "visit_rows"
  config.supervised.update(steps=40, target_field="demonstration")
  config.supervised.optimizer.update(learning_rate=1e-4, warmup_steps=4)

  config.rollout.update(environment="simulated_user", max_turns=5, stop_strings=("\n",))
  config.reward.name, config.advantage.name = "clicks", "turn_returns"
  config.turn_returns = ConfigDict(dict(discount=1.0))
  config.optimizer.learning_rate = 1e-5
  config.eval.update(figures=("visit_figures",), max_examples=256)
  config.visit_figures = ConfigDict(dict(oracle_calls=20_000))

  config = shrink(config, variant)
  if variant:
    config.data.train = config.data.eval = "task:bait"
    config.data.task.update(levels=(3,), train_examples=64, eval_examples=2)
    config.eval.samples = 4
    config.visit.update(user="bait", slate=1, prompt="{candidates}\n", briefing="")
    config.visit.update(clicked="+", ignored="-")
    config.model.scratch.update(layers=1, width=32, heads=2)
    config.supervised.update(steps=40, batch_size=2)
    config.supervised.optimizer.learning_rate = 1e-2
    config.rollout.update(prompts_per_step=2, group_size=4, max_rows=4)
    config.rollout.update(max_turns=3, max_new_tokens=16)
    config.rl.update(steps=2, microbatch_tokens=64)
  return config
