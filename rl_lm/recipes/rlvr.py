"""The default recipe: an optional supervised warm start, then RL on a verifiable reward."""

from typing import Any

from rl_lm.recipes.hesitation import with_abstentions
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl
from rl_lm.training.supervised import train_supervised


def rlvr(job: Job) -> dict[str, Any]:
  """Trains, with an evaluation on each side of the RL stage."""
  config, run = job.config, job.run
  warm_start, rl = (
    job.stage("supervised", config.supervised.steps),
    job.stage("rl", config.rl.steps),
  )
  if not rl.started:
    examples = with_abstentions(job.demonstrations, config)
    if not warm_start.started:
      run.params["policy"] = job.initial_params()
    if warm_start.steps:
      optimizer, batch_size = job.supervised_optimizer, config.supervised.batch_size
      train_supervised(run, warm_start, examples, job.encode, optimizer, batch_size)
    job.evaluate_before()
  train_rl(run, rl, job.method, config)
  return job.finish()
