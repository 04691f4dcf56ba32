"""After Retell, Reward, Repeat (arXiv 2601.17226): rewrites stories' endings. See docs/rrr.md.

  python -m rl_lm.main --config=rrr --workdir=runs/rrr \
    --config.data.train=stories.jsonl@train --config.data.eval=stories.jsonl@test

Narrativity alone pays for any well-shaped ending. To pay for one that fits the story, add
--config.story_reward.measures=narrativity,min_lrc.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import judge_section


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.recipe, config.rrr = "rrr", ConfigDict(dict(labelled=""))
  config.model.name, config.model.lora.rank = "Qwen/Qwen2.5-1.5B-Instruct", 16
  config.data.row_function = "retelling"
  config.reward.name = "story_reward"
  config.story_reward = ConfigDict(dict(measures="narrativity", max_sentences=3))
  config.judge = ConfigDict(judge_section(model="Qwen/Qwen3-1.7B", ask="write", reply_tokens=128))
  config.eval_judge = ConfigDict(judge_section(ask="write", reply_tokens=128))
  config.eval.update(collector="judge_stories", figures=("story_figures",))
  config.rollout.update(group_size=8, max_prompt_tokens=1024, max_new_tokens=128)
  config.objective.kl_coefficient = 0.04
  config.optimizer.learning_rate, config.supervised.optimizer.learning_rate = 1e-5, 1e-4
  shrink(config, variant)
  if variant:
    config.model.scratch.update(layers=1, width=32, heads=2)
    config.data.train = config.data.eval = "task:stories"
    config.data.task.update(levels=(2,), train_examples=64, eval_examples=4)
    config.retelling = ConfigDict(dict(instruction="", template="{counterfactual}"))
    config.judge.factory = "rl_lm.recipes.rrr.scripted:GrammarJudge"
    # From prompts alone, as above. With these stops, some random endings reach the judge.
    config.supervised.steps, config.rollout.stop_strings = 0, tuple(".!?;,aeiou")
    config.rollout.update(prompts_per_step=4, group_size=4, max_new_tokens=24, max_rows=16)
    config.eval.samples = 4  # With the shapes of training, nothing more is compiled.
    config.rl.update(steps=2, microbatch_tokens=128)
    config.optimizer.measure_spectrum_every = 0
  return config
