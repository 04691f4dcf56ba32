"""ProMed (arXiv 2508.13514): learns to question a patient before it answers. See docs/promed.md.

  python -m rl_lm.main --config=promed --workdir=runs/promed \
    --config.data.train=cases.jsonl@train --config.data.eval=cases.jsonl@test
"""

import dataclasses

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import judge_section
from rl_lm.recipes.promed.dialogue import Dialogue

MODELS = ("patient", "fact_checker", "valuer", "teacher")


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.recipe = "promed"
  config.data.row_function = "patient_cases"
  config.patient_cases = ConfigDict(dict(opening="first_sentence"))
  config.dialogue = ConfigDict(dataclasses.asdict(Dialogue()))
  for section in MODELS:
    config[section] = ConfigDict(judge_section())
  # Unless named, the valuer and teacher are model.name, and an encoder checks the facts.
  config.patient.model = "HuggingFaceTB/SmolLM2-360M-Instruct"

  config.promed = ConfigDict(dict(cases=256, iterations=32, width=4, exploration=2.2, bonus=2.0))
  config.supervised.update(steps=100)
  config.supervised.optimizer.update(learning_rate=1e-4, warmup_steps=5)

  config.rollout.update(environment="consultation", collector="weigh_facts", max_turns=11)
  config.rollout.update(group_size=4, temperature=0.7, max_new_tokens=1024)
  config.consultation = ConfigDict(dict(reply_tokens=64))
  config.weigh_facts = ConfigDict(dict(temperature=2.0, uniform=False, exact_facts=10))
  config.reward.name, config.advantage.name = "information_gain", "token_baseline"
  config.information_gain = ConfigDict(dict(alpha=2.0, beta=1.0, gamma=3.0, to_go=False))
  config.information_gain.update(summary_tokens=256, similarity=0.6)
  config.objective.update(reduction="sequence_mean", kl_coefficient=0.04, kl_estimator="k3")
  config.optimizer.learning_rate = 5e-6
  config.model.lora.rank = 8

  config = shrink(config, variant)
  if variant:
    config.data.train = config.data.eval = "task:findings"
    config.data.task.update(levels=(4,), train_examples=16, eval_examples=2)
    config.patient_cases.template = "{opening}{question}"
    config.dialogue.update(question="?", answer="!", briefing="", unknown="0", last_call=".")
    for section in MODELS:
      config[section].model = "scripted"
    config.model.scratch.update(layers=1, width=32, heads=2)
    config.model.lora.rank = 0
    config.promed.iterations = 8
    config.supervised.update(steps=40, batch_size=3)
    config.supervised.optimizer.learning_rate = 1e-2
    config.rollout.update(prompts_per_step=2, group_size=4, max_rows=4)
    config.rollout.update(max_turns=4, max_new_tokens=40)
    config.rl.update(steps=2, microbatch_tokens=128)
  return config
