"""Feature-based, auxiliary-based and policy-based trading agents. See docs/finance.md.

  python -m rl_lm.main --config=finance --workdir=runs/finance \
    --config.market.prices=prices.csv --config.market.texts=news.jsonl

Without the files it trades a synthetic market. It is a benchmark of methods, and no evidence of
profit.
"""

from ml_collections import ConfigDict

from rl_lm.agents import PpoOptions
from rl_lm.config import load_config, shrink
from rl_lm.recipes.finance.folds import Folds
from rl_lm.recipes.finance.options import FinanceOptions, MarketOptions


def get_config(variant: str = "") -> ConfigDict:
  config = shrink(load_config("grpo").unlock(), variant)
  config.recipe, config.reward.name = "finance", "day_return"
  # A position changes nothing but the next day's cost, so the horizon is short.
  agent = PpoOptions(width=32, rollout_steps=512, learning_rate=1e-3, discount=0.5)
  sections = dict(finance=FinanceOptions(), market=MarketOptions(), folds=Folds(), agent=agent)
  for name, section in sections.items():
    config[name] = ConfigDict(vars(section))
  config.data.train = config.data.eval = ""
  config.supervised.update(steps=50, batch_size=16)
  config.supervised.optimizer.update(learning_rate=1e-4, warmup_steps=5)
  config.rollout.update(prompts_per_step=64, group_size=4, max_new_tokens=1, ignore_eos=True)
  # Dividing by a group's deviation would leave only the sign of a return, and drop the costs.
  config.advantage.name = "dr_grpo"
  config.objective.entropy_coefficient = 0.1  # Or it settles on flat before it finds a signal.
  config.rl.steps, config.model.lora.rank = 64, 8
  config.optimizer.update(learning_rate=2e-5, measure_spectrum_every=0)
  if variant:
    config.model.scratch.update(layers=1, width=32, heads=2)
    config.model.lora.rank = 0
    config.finance.update(tone_prompt="{text}?", policy_prompt="{returns}{position:.1} {texts}:")
    config.finance.update(agents=("long", "auxiliary", "feature", "policy"), lags=3)
    config.market.days, config.folds.count = 120, 1
    config.supervised.update(steps=20, batch_size=4)
    config.supervised.optimizer.update(learning_rate=2e-2, warmup_steps=0)
    config.rollout.prompts_per_step, config.agent.rollout_steps = 4, 16
    config.rl.update(steps=2, microbatch_tokens=128)
  return config
