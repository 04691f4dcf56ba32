"""CLARity (arXiv 2510.09278) on your own multiple-choice questions. See docs/clarity.md.

  python -m rl_lm.main --config=clarity --workdir=runs/clarity \
    --config.data.train=questions.jsonl@train --config.data.eval=questions.jsonl@test
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import judge_section

INSTRUCTION = (
  "Any number of the options may be answers. Between <think> and </think>, give each option one "
  "line that starts with its letter, explains it, and ends by saying whether you choose it. Then "
  "write the letters that you choose in braces, as in <answer>{A, C}</answer>, or "
  "<answer>{}</answer> for none."
)


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.recipe = "clarity"
  config.clarity = ConfigDict(
    dict(refine_steps=50, switch_at=0.95, reformulate=0.5, rank_samples=8, flip=0.5)
  )
  # A smaller model seldom writes the format unless a warm start shows it.
  config.model.name = "Qwen/Qwen2.5-1.5B-Instruct"
  config.data.update(row_function="option_sets", instruction=INSTRUCTION)
  config.reward.name = "choice_set, consistency"
  config.judge = ConfigDict(judge_section(model="Qwen/Qwen3-1.7B", ask="set"))
  config.eval_judge = ConfigDict(judge_section(ask="set"))
  config.rewriter = ConfigDict(judge_section())
  config.eval.update(collector="judge_consistency", figures=("consistency_rates",))
  config.rollout.update(
    prompts_per_step=128, group_size=6, max_prompt_tokens=2048, max_new_tokens=2048
  )
  config.rl.update(minibatches=2, microbatch_tokens=4096)
  config.objective.update(kl_coefficient=0.001, kl_estimator="k3")
  config.optimizer.learning_rate = 5e-7
  shrink(config, variant)
  if variant:
    config.data.update(train="task:sum_choices", eval="task:sum_choices", instruction="")
    config.data.task.update(train_examples=16, eval_examples=4)
    config.supervised.update(steps=70, batch_size=3, target_field="demonstration")
    config.supervised.optimizer.learning_rate = 1e-2
    config.clarity.update(refine_steps=2, rank_samples=4, statement="{stem}{option}")
    config.clarity.update(ask_true="True?", ask_false="False?")
    config.judge.model = "rule"
    config.rollout.update(prompts_per_step=4, group_size=4, max_new_tokens=64, max_rows=4)
    config.model.scratch.update(layers=1, width=32)
    config.eval.samples = 4  # With the shapes of training, nothing more is compiled.
    config.rl.update(steps=2, minibatches=1, microbatch_tokens=128)
    config.optimizer.measure_spectrum_every = 0
  return config
