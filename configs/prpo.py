"""PRPO (arXiv 2510.17385): predicts a column of a CSV or ARFF table. See docs/prpo.md.

  python -m rl_lm.main --config=prpo --workdir=runs/prpo \
    --config.data.train=table.csv@train --config.data.eval=table.csv@test
"""

from ml_collections import ConfigDict

from rl_lm.config import load_config, shrink


def get_config(variant: str = "") -> ConfigDict:
  config = shrink(load_config("grpo").unlock(), variant)
  config.data.row_function, config.reward.name = "table", "table_answer"
  config.rollout.update(group_size=5, collector="column_orders")  # Five under each order.
  config.column_orders = ConfigDict(dict(count=4))
  config.advantage.name, config.prpo = "prpo", ConfigDict(dict(alpha=0.1))
  config.objective.update(kl_coefficient=0.001, kl_estimator="k3", reduction="sequence_mean")
  config.eval.update(temperature=0.0, collector="unseen_orders", figures=("table_figures",))
  if variant:
    config.data.update(train="task:table", eval="task:table", answer_field="answer")
    config.data.task.update(levels=(4,), train_examples=500)
    config.table = ConfigDict(dict(ignore="prompt, level", clause="{name}{value}", question="="))
    config.supervised.steps, config.rollout.max_new_tokens = 40, 3
  return config
