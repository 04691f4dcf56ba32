"""Homura (arXiv 2601.10187): translation within a budget of syllables. See docs/homura.md.

  python -m rl_lm.recipes.homura.build film.zh.srt film.en.srt --languages zh en --out lines
  python -m rl_lm.main --config=homura --workdir=runs/homura \
    --config.data.train=lines/train.jsonl --config.data.eval=lines/test.jsonl
"""

import string

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import judge_section

_SCRIPTED = "rl_lm.recipes.homura.scripted"


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.model.name = "Qwen/Qwen2.5-1.5B-Instruct"
  config.data.row_function, config.reward.name = "timed_lines", "homura"
  config.timed_lines = ConfigDict(dict(band=(), counter="spoken", output_format="json"))
  config.homura = ConfigDict(dict(sharpness=100.0, distance="farther"))
  config.judge = ConfigDict(judge_section(model="Qwen/Qwen3-1.7B"))
  config.back_translator = ConfigDict(judge_section())  # By default, the judge does that too.
  config.rollout.update(prompts_per_step=128, group_size=5, max_new_tokens=96)
  config.rl.update(minibatches=4, microbatch_tokens=2048)
  config.objective.update(kl_coefficient=0.001, kl_estimator="k3")
  config.eval.update(temperature=0.0, figures=("length_and_meaning", "reference_scores"))
  shrink(config, variant)
  if variant:
    config.data.update(train="task:translation", eval="task:translation")
    config.data.task.update(levels=(3,), train_examples=200, eval_examples=4)
    config.timed_lines.update(counter=f"{_SCRIPTED}:count", output_format="plain", mean_length=3.0)
    config.timed_lines.template = "{source} {most}="
    config.homura.embedder = f"{_SCRIPTED}:embed"
    config.judge.update(model="", factory=f"{_SCRIPTED}:Interpreter")
    config.model.scratch.update(layers=1, width=32)
    # Random weights seldom end a response, so a capital does. Then no warm start is needed.
    config.supervised.steps = 0
    config.rollout.update(prompts_per_step=4, stop_strings=tuple(string.ascii_uppercase))
    # With the shapes of training, nothing more is compiled.
    config.eval.update(samples=8, temperature=1.0, figures=("length_and_meaning",))
    config.rl.update(steps=2, minibatches=1, microbatch_tokens=128)
    config.optimizer.measure_spectrum_every = 0
  return config
