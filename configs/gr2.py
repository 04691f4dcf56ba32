"""GR2 (arXiv 2602.07774): a reranker that reasons over semantic IDs. See docs/gr2.md.

  python -m rl_lm.main --config=gr2 --workdir=runs/gr2 --config.ranked_lists.catalog=items.json \
    --config.data.train=histories.csv@train --config.data.eval=histories.csv@test \
    --config.teacher.model=TEACHER
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import judge_section


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.recipe = "gr2"
  config.gr2 = ConfigDict(dict(mid_steps=1000, traces=1024, targeted_share=0.0, reason_weight=0.5))
  config.data.row_function = "ranked_lists"
  config.ranked_lists = ConfigDict(dict(catalog="", candidates=10, history=10))
  config.model.new_tokens = "semantic_ids"
  config.semantic_ids = ConfigDict(dict(levels=4, codes=256, file=""))
  config.teacher = ConfigDict(judge_section(model="HuggingFaceTB/SmolLM2-360M-Instruct"))
  config.supervised.update(steps=200, batch_size=16)
  config.supervised.optimizer.update(learning_rate=1e-4, warmup_steps=10)

  config.reward.name = "rank_gain"
  config.rank_gain = ConfigDict(dict(format_bonus=0.1, conditional=True))
  # No reward is outside this window, so a group is replaced just if its rewards are all equal.
  config.rollout.collector = "difficulty_filter, dynamic_sampling"
  config.difficulty_filter = ConfigDict(dict(low=-1.0, high=2.0))
  config.dynamic_sampling = ConfigDict(dict(rounds=10))
  config.rollout.max_prompt_tokens = 1024
  config.rl.update(minibatches=4, microbatch_tokens=2048)
  config.objective.update(clip_high=0.28, reduction="token_mean")
  config.eval.update(collector="semantic_prompts", figures=("ranking_figures",), temperature=0.0)

  config = shrink(config, variant)
  if variant:
    scripted = "rl_lm.recipes.gr2.scripted"
    config.data.train = config.data.eval = config.ranked_lists.catalog = "task:shoppers"
    config.data.task.update(levels=(2,), train_examples=600, eval_examples=16)
    config.model.scratch.update(layers=1, width=32, heads=2)
    config.ranked_lists.update(candidates=3, history=2, title_characters=0, instruct=False)
    config.semantic_ids.update(levels=3, codes=8, hidden=32, latent=8, steps=50)
    config.semantic_ids.embedder = f"{scripted}:word_counts"
    config.teacher.update(model="", factory=f"{scripted}:ShopTeacher")
    config.gr2.update(mid_steps=4, traces=64, targeted_share=0.5)
    config.supervised.update(steps=150, batch_size=3)
    config.supervised.optimizer.learning_rate = 1e-2
    config.rollout.update(prompts_per_step=4, group_size=4, max_new_tokens=48)
    config.rl.update(steps=2, minibatches=2)
  return config
