"""CLARity: RL on multiple choice, with a reward for reasoning that agrees with the answer.

Lin et al., arXiv 2510.09278. docs/clarity.md says where we depart from it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.options import check_at_least, check_within
from rl_lm.recipes.clarity.dealing import ASK_FALSE, ASK_TRUE, STATEMENT, Dealer
from rl_lm.recipes.clarity.reformulation import Reformulation
from rl_lm.recipes.clarity.responses import letters_of
from rl_lm.recipes.rlvr import warm_start
from rl_lm.rollout.seams import Handle
from rl_lm.rollout.seeds import Stream
from rl_lm.rollout.sources import UniformSource
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl


def clarity(
  job: Job,
  *,
  refine_steps: int = 50,
  switch_at: float = 0.95,
  reformulate: float = 0.5,
  rank_samples: int = 8,
  flip: float = 0.5,
  statement: str = STATEMENT,
  ask_true: str = ASK_TRUE,
  ask_false: str = ASK_FALSE,
) -> dict[str, Any]:
  """Reformulates the easy questions, refines the reasoning's form, then monitors its consistency.

  Args:
    job: The run. `rl.steps` and `reward.name` are those of the monitor stage.
    refine_steps: The most steps of the refine stage. At 0 there is none.
    switch_at: The share of a batch that must be structured for it to end sooner.
    reformulate: The share of the questions, the easiest, to deal into new ones.
    rank_samples: How many responses to each question tell how easy it is.
    flip: For `Dealer`, as are the rest.
    statement: A template.
    ask_true: The stem of a new question.
    ask_false: That of a flipped one.
  """
  config = job.config
  check_at_least(0, "clarity", refine_steps=refine_steps)
  check_within(0, 1, "clarity", switch_at=switch_at)
  if refine_steps and not config.rl.steps:  # Its results would take the place of the start's.
    raise UserError("rl.steps is 0, so the refined model would not be tested. Set it to 1 or more.")
  letters_of(job.examples[0])
  dealer = Dealer(statement, ask_true, ask_false, flip)
  reformulation = Reformulation(job, dealer, reformulate, rank_samples)

  refine, monitor = job.stage("refine", refine_steps), job.stage("rl", config.rl.steps)
  if not (refine.started or monitor.started):
    warm_start(job)
    reformulation.build()
    job.evaluate_before()
  examples = reformulation.examples()
  if refine_steps and not monitor.started:
    refining = changed(config, {"reward.name": "structure", "rl.steps": refine_steps})
    method = job.method_for(refining, examples)
    # An order of its own, or the monitor stage would begin with the same questions again.
    source = UniformSource(examples, Stream.REFINE_ORDER)
    method = dataclasses.replace(method, source=source, hooks=[*method.hooks, Switch(switch_at)])
    train_rl(job.run, refine, method, refining)
  # A new stage makes the reference a copy of the policy, and starts the optimizer afresh.
  train_rl(job.run, monitor, job.method_on(examples), config)
  return job.finish()


@dataclasses.dataclass
class Switch:
  """A hook that ends the stage once this share of a batch is structured."""

  rate: float
  ends_stage: bool = False

  def __call__(self, run: Handle, metrics: Mapping[str, float]) -> dict[str, float]:
    self.ends_stage = metrics.get("reward/structured", -1) >= self.rate
    return {"switched": int(self.ends_stage)}

  def get_state(self) -> bool:
    return self.ends_stage

  def set_state(self, state: bool) -> None:
    self.ends_stage = state
