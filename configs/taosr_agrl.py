"""TaoSR-AGRL (arXiv 2510.08048): grades rows by a rule table. See docs/taosr_agrl.md.

  python -m rl_lm.main --config=taosr_agrl --workdir=runs/relevance \
    --config.data.train=pairs.csv@train --config.data.eval=pairs.csv@test
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = load_config("grpo").unlock()
  config.recipe = "taosr_agrl"
  config.taosr_agrl = ConfigDict(
    dict(hinted_share=0.25, offline_samples=8, keep_unsolved=False, balance=1.0)
  )
  config.data.row_function = "graded_rows"
  config.graded_rows = ConfigDict(dict(rules="", instruct=True))
  config.supervised.update(steps=100, target_field="demonstration")
  config.supervised.optimizer.update(learning_rate=1e-4, warmup_steps=5)

  config.reward.name = "rule_reward"
  config.rule_reward = ConfigDict(dict(reasoning=0.2, leak=0.0))
  config.rollout.update(prompts_per_step=64, group_size=16, temperature=0.99)
  config.rollout.collector = "guided_replay, difficulty_filter"
  config.guided_replay = ConfigDict(dict(threshold=0.1, train_hinted=False))
  config.difficulty_filter = ConfigDict(dict(low=0.01, high=0.9))
  config.advantage.name = "clipped_grpo"
  config.clipped_grpo = ConfigDict(dict(limit=2.0))
  config.objective.update(reduction="sequence_mean", kl_coefficient=0.001)
  config.eval.figures = ("rule_figures",)

  config = shrink(config, variant)
  if variant:
    config.data.train = config.data.eval = "task:relevance"
    config.data.task.update(levels=(5,), train_examples=32, eval_examples=8)
    config.model.scratch.update(layers=1, width=32, heads=2)
    config.graded_rows.instruct = False
    config.supervised.update(steps=120, batch_size=3)
    config.supervised.optimizer.learning_rate = 1e-2
    config.taosr_agrl.update(offline_samples=4, keep_unsolved=True)
    config.rollout.update(group_size=4, max_rows=4, max_new_tokens=56)
  return config
