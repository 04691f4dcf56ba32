"""OPQE (arXiv 2510.17139): PPO on passages that are added to a search query. See docs/opqe.md.

  python -m rl_lm.main --config=opqe --workdir=runs/opqe \
    --config.data.train=collection:scifact@train --config.data.eval=collection:scifact@test

With --mode=eval and no trained run, it measures prompted expansion and the bare queries.
`opqe:paper` has the paper's model, its <think> and <answer> tags, and room for them.
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink
from rl_lm.judge_options import judge_section

_TAGS = "Think between <think> and </think>, then give the result between <answer> and </answer>."


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("ppo").unlock()
  config.data.instruction = "Write a short passage that answers this query."
  config.reward.name = "retrieval"
  config.retrieval = ConfigDict(dict(keep_query=True, retriever="bm25", measure="ndcg@10"))
  config.rollout.update(prompts_per_step=128, temperature=0.6, max_new_tokens=128)
  config.gae.kl_coefficient = 0.001
  config.eval.update(temperature=0.0, figures=("retrieval_figures",))
  config.writer = ConfigDict(judge_section())  # For eval.collector=outside_writer.

  if variant == "paper":
    config.model.name, config.reward.answer_format = "Qwen/Qwen2.5-3B-Instruct", "tags"
    config.data.instruction += " " + _TAGS
    config.retrieval.require_think, config.rollout.max_new_tokens = True, 512
    return config
  config = shrink(config, variant)
  if variant:
    config.data.update(train="task:synonyms", eval="task:synonyms", instruction="=")
    config.data.task.update(levels=(3,), train_examples=256, eval_examples=16)
    config.model.scratch.update(layers=1, width=32, heads=2)
    config.retrieval.language = ""
    config.supervised.update(steps=40, batch_size=12)
    config.rollout.update(prompts_per_step=16, group_size=1, max_new_tokens=8)
  return config
