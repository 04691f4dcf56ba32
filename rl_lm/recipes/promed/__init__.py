"""ProMed: a doctor model learns to ask before it answers, by Shapley information gain.

arXiv 2508.13514. docs/promed.md says what is from the paper and what is ours.
"""

from typing import Any

from rl_lm.recipes.promed.demonstrations import KEYS, with_searched_dialogues
from rl_lm.recipes.promed.search import SearchOptions
from rl_lm.recipes.rlvr import warm_start
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl


class ProMed(SearchOptions):
  """The recipe: a tree search for good dialogues, a warm start on them, and then RL.

  With `supervised.target_field`, that column has the doctor's turns, and nothing is searched.
  """

  warm_start_keys = KEYS

  def __call__(self, job: Job) -> dict[str, Any]:
    config = job.config
    rl = job.stage("rl", config.rl.steps)
    if not rl.started:
      searches = config.supervised.steps and not config.supervised.target_field
      warm_start(with_searched_dialogues(job, self) if searches else job)
      job.evaluate_before()
    train_rl(job.run, rl, job.method, config)
    return job.finish()
