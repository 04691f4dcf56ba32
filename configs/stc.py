"""Stepwise Think-Critique (arXiv 2512.15662), for your own model and data. See docs/stc.md.

  python -m rl_lm.main --config=stc --workdir=runs/stc \
    --config.data.train=train.jsonl --config.data.eval=test.jsonl --config.teacher.model=TEACHER
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import judge_section


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.recipe = "stc"
  config.stc = ConfigDict(dict(problems=1024, attempts=2, temperature=0.7, hindsight=True))
  config.stc.update(justification_tokens=64, compact_share=0.5)
  config.teacher = ConfigDict(judge_section(model="HuggingFaceTB/SmolLM2-360M-Instruct"))
  config.markup = ConfigDict(
    dict(critic="<critic>", score="<score>", score_end="</score>", critic_end="</critic>")
  )
  config.markup.compact_flag = "Write no critiques."
  config.supervised.update(steps=200, batch_size=16)
  config.supervised.optimizer.update(learning_rate=5e-5, warmup_steps=10)
  config.rollout.update(collector="outside_critiques", max_new_tokens=768)
  config.rl.update(annotators=("critique_tokens",), microbatch_tokens=2048)
  config.advantage.name = "stc_advantage"
  config.stc_advantage = ConfigDict(dict(reason=1.0, critique=1.0, format=0.1, dense=0.0))
  config.eval.update(collector="inference", figures=("critique_f1",))
  config.inference = ConfigDict(dict(mode="full", critique_tokens=128))
  config = shrink(config, variant)
  if variant:
    config.data.row_function, config.supervised.target_field = "worked_sums", "worked"
    config.reward.name = "sum_answer"
    config.teacher.model = "sum_checker"
    config.stc.update(problems=256, attempts=0, justification_tokens=4, hindsight=False)
    config.markup.update(critic="[", score="|", score_end="", critic_end="]", compact_flag="!")
    config.supervised.update(steps=80, batch_size=8)
    config.rollout.update(prompts_per_step=4, max_new_tokens=48)
    config.inference.critique_tokens = 12
  return config
