"""Omni-RRM (arXiv 2602.00846): a judge of responses to media, with a rubric. See docs/omni_rrm.md.

  python -m rl_lm.main --config=omni_rrm --workdir=runs/judge \
    --config.omni_rrm.questions=train.jsonl --config.omni_rrm.held_out_questions=test.jsonl \
    --config.teacher.model=NAME --config.teacher.url=URL \
    --config.second_teacher.model=NAME --config.second_teacher.url=URL
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import judge_section

_MODELS = {
  "strong": "HuggingFaceTB/SmolVLM-500M-Instruct",
  "weak": "HuggingFaceTB/SmolVLM-256M-Instruct",
  "teacher": "",
  "second_teacher": "",
}


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.recipe = "omni_rrm"
  config.omni_rrm = ConfigDict(
    dict(questions="", held_out_questions="", asking="record", text_only="", hard_only=True)
  )
  for role, name in _MODELS.items():
    config[role] = ConfigDict(judge_section(model=name))
  config.model.name = "HuggingFaceTB/SmolVLM-256M-Instruct"
  config.data.update(row_function="rubric_pair", image_field="image")
  config.rubric_pair = ConfigDict(dict(template="", reasoning_first=False, hard_margin=2))
  config.reward.name = "rubric"
  config.supervised.steps = 200
  config.supervised.optimizer.learning_rate = 1e-4  # A projector may start from nothing.
  config.rollout.update(max_prompt_tokens=2048, max_new_tokens=512)
  config.rl.microbatch_tokens = 4096
  config.eval.update(collector="judge_checks", figures=("judge_figures",), temperature=0.0)
  shrink(config, variant)
  if variant:
    config.media.image_encoder = "scratch"
    config.data.update(train="", eval="")
    config.data.task.update(levels=(4,), train_examples=48, eval_examples=4)
    config.omni_rrm.update(questions="task:colours", held_out_questions="task:colours")
    config.omni_rrm.text_only = "weak"
    for role in _MODELS:
      config[role].update(model="", factory="rl_lm.recipes.omni_rrm.scripted:Looker")
    config.rubric_pair.template = "{question} A {a} B {b}"
    config.supervised.update(steps=160, batch_size=1)
    config.supervised.optimizer.update(name="muon", learning_rate=1e-2, decay="cosine")
    config.rollout.update(prompts_per_step=2, group_size=8, max_new_tokens=208, temperature=0.7)
    config.rl.steps, config.optimizer.measure_spectrum_every = 2, 0
  return config
