"""Re:Form (arXiv 2507.16331): RL on Dafny specifications, for your own programs. See docs/dafny.md.

  python -m rl_lm.main --config=dafny --workdir=runs/dafny \
    --config.data.train=programs.jsonl@train --config.data.eval=programs.jsonl@test
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import judge_section


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.recipe = "dafny"
  config.dafny = ConfigDict(dict(supervised_share=0.4))
  config.data.row_function = "dafny_programs"
  config.dafny_programs = ConfigDict(dict(form="whole", field="", worded=True, max_characters=0))
  config.dafny_programs.update(python_field="python", rounds=10)
  config.translator = ConfigDict(judge_section())
  config.verifier = ConfigDict(dict(seconds=30, megabytes=4096, workers=0, cache=""))
  config.reward.name = "specification"
  config.specification = ConfigDict(
    dict(malformed=0.01, syntax=0.2, verification=0.4, strength=0.4)
  )
  config.supervised.update(steps=200, batch_size=16)
  config.supervised.optimizer.update(learning_rate=5e-5, warmup_steps=10)
  config.rollout.update(group_size=4, max_prompt_tokens=768, max_new_tokens=1024)
  config.optimizer.learning_rate = 1e-5
  config.rl.microbatch_tokens = 2048
  config.eval.figures = ("specification_rates",)
  shrink(config, variant)
  if variant:
    config.data.train = config.data.eval = "task:dafny_chains"
    config.data.task.update(train_examples=1, eval_examples=1)
    config.dafny_programs.update(form="slots", worded=False)
    config.dafny.supervised_share = 1.0
    config.supervised.update(steps=32, batch_size=1)
    config.rollout.update(prompts_per_step=1, group_size=8, max_new_tokens=64, temperature=1.2)
    config.rl.steps, config.verifier.cache = 2, "none"
  return config
