"""GRPO with tools, by default a calculator. See docs/tools.md.

  python -m rl_lm.main --config=tools --workdir=runs/tools --config.tools.functions=my.py:search \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config


def get_config(variant: str = "") -> ConfigDict:
  config = load_config(f"grpo:{variant}" if variant else "grpo").unlock()
  config.rollout.update(environment="tools", max_turns=4, max_observation_tokens=256)
  config.rollout.update(max_prompt_tokens=1024, max_new_tokens=1024)
  config.tools = ConfigDict(dict(functions="calculator", timeout=30.0, workers=16))
  if variant:
    config.data.row_function = "rl_lm.rollout.calculator:with_call"
    config.supervised.update(steps=120, batch_size=4, target_field="worked")
    config.tools.briefing = ""  # A model from scratch cannot read it.
    config.rollout.update(max_new_tokens=112, temperature=0.7)
    config.rl.steps = 2
    config.data.task.eval_examples = 4
  return config
