"""The default recipe: an optional supervised warm start, then RL on a verifiable reward."""

from typing import Any

from rl_lm.recipes.hesitation import with_abstentions
from rl_lm.rollout.seams import declares
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl
from rl_lm.training.supervised import train_supervised


@declares(keeps_media=True)
def rlvr(job: Job) -> dict[str, Any]:
  """Trains, with an evaluation on each side of the RL stage."""
  rl = job.stage("rl", job.config.rl.steps)
  if not rl.started:
    warm_start(job)
    job.evaluate_before()
  train_rl(job.run, rl, job.method, job.config)
  return job.finish()


def warm_start(job: Job) -> None:
  """Gives the run its policy: `model.name`, after the supervised stage if that has any steps."""
  config, run = job.config, job.run
  stage = job.stage("supervised", config.supervised.steps)
  examples = with_abstentions(job.demonstrations, config)
  if not stage.started:
    run.params["policy"] = job.initial_params()
  if stage.steps:
    optimizer, batch_size = job.supervised_optimizer, config.supervised.batch_size
    train_supervised(run, stage, examples, job.encode, optimizer, batch_size, job.demonstrate)
