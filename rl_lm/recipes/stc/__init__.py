"""Stepwise Think-Critique: one model reasons, and critiques each of its steps as it goes.

Xu et al., arXiv 2512.15662. docs/stc.md says what is from the paper and what is ours.
"""

import dataclasses
from typing import Any

from rl_lm.errors import UserError
from rl_lm.options import check_at_least, check_within
from rl_lm.recipes.rlvr import warm_start
from rl_lm.recipes.stc.labelled import LABELLED
from rl_lm.recipes.stc.markup import Markup
from rl_lm.recipes.stc.rewards import OutsideCritiques
from rl_lm.recipes.stc.traces import critiqued_traces, with_compact
from rl_lm.recipes.stc.writer import TraceWriter
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl


def stc(
  job: Job,
  *,
  problems: int = 1024,
  attempts: int = 2,
  temperature: float = 0.7,
  justification_tokens: int = 64,
  hindsight: bool = True,
  compact_share: float = 0.5,
) -> dict[str, Any]:
  """Gets critiqued traces, teaches them in the supervised stage, and then trains by RL.

  Args:
    job: Its demonstrations are traces already, or the problems for the section `teacher`.
    problems: How many of those to draw.
    attempts: The policy's solutions to each, beside the row's own or the teacher's.
    temperature: Of those solutions, and of the teacher's critiques.
    justification_tokens: The most that the teacher may write about one step.
    hindsight: Whether a teacher that misjudges what is known is told, and writes that critique
      again. If not, the solution is dropped.
    compact_share: Of the faultless traces, those that are also shown in compact mode.
  """
  check_at_least(1, "stc", problems=problems, justification_tokens=justification_tokens)
  check_at_least(0, "stc", attempts=attempts)
  check_within(0.01, 100, "stc", temperature=temperature)
  check_within(0, 1, "stc", compact_share=compact_share)
  config, run, method = job.config, job.run, job.method
  if LABELLED in job.examples[0].fields:
    raise UserError("data.train has labelled steps, which only evaluation reads. Use data.eval.")
  rl = job.stage("rl", config.rl.steps)
  supervised = job.stage("supervised", config.supervised.steps)
  if not rl.started:
    if supervised.steps:
      writer = TraceWriter(job, attempts, temperature, justification_tokens, hindsight)
      traces = critiqued_traces(job, writer, problems, fixed=supervised.started)
      shown = with_compact(traces, Markup.of(config), compact_share, run.seed)
      job = dataclasses.replace(job, demonstrations=shown)
    warm_start(job)
    job.evaluate_before()
  # A resume may score a batch in flight with this, and not through the collector.
  reward = OutsideCritiques(method.reward, config) if method.reward else None
  train_rl(run, rl, dataclasses.replace(method, reward=reward), config)
  return job.finish()
