"""Outer prefixes: RL in which the policy must sometimes finish a weaker model's solution.

Shen et al., arXiv 2608.27420. docs/outer_prefix.md says where we depart from it.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

from rl_lm.errors import UserError
from rl_lm.options import check_within
from rl_lm.recipes.outer_prefix.cutting import FINAL_ANSWER, STEP_END, Cutter
from rl_lm.recipes.outer_prefix.source import PrefixedSource, tosses
from rl_lm.recipes.outer_prefix.store import PrefixStore
from rl_lm.recipes.outer_prefix.writer import SECTION, PrefixWriter
from rl_lm.recipes.rlvr import warm_start
from rl_lm.recipes.teachers import teacher_in, unload
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.sources import UniformSource
from rl_lm.training.job import Job
from rl_lm.training.rl import train_rl
from rl_lm.types import Example


def outer_prefix(
  job: Job,
  *,
  probability: float = 0.2,
  temperature: float = 0.4,
  max_tokens: int = 256,
  cut: str = "entropy",
  step_end: str = STEP_END,
  final_answer: str = FINAL_ANSWER,
  room: float = 0.25,
) -> dict[str, Any]:
  """Builds the prefixes with the model of the section `weak`, then trains as `rlvr` does.

  Args:
    job: The run.
    probability: That a prompt gets its prefix, each time it is drawn.
    temperature: The weak model's.
    max_tokens: Of its solutions, which `rollout.max_new_tokens` also limits.
    cut: `entropy` or `random`.
    step_end: A regular expression for what ends a step.
    final_answer: One for what a prefix may not hold. If empty, it may hold anything.
    room: The share of `rollout.max_new_tokens` that a prefix must leave to the policy.
  """
  config = job.config
  check_within(0, 1, "outer_prefix", probability=probability)
  cutter = Cutter(cut, step_end, final_answer, room, config.rollout.max_new_tokens)
  weak = teacher_in(config, SECTION, "generate")
  writer = PrefixWriter(job, weak, temperature, max_tokens, cutter)
  store = PrefixStore(job.workdir.path / "prefixes", writer.settings)

  rl = job.stage("rl", config.rl.steps)
  # Once RL has started, a prefix that came late would make a resume differ.
  missing = store.missing(_may_get_a_prefix(job, probability), retry=not rl.started)
  if missing or not rl.started:  # A run that is given more steps needs its starting policy again.
    _check_start_remains(job, rl.started)
    warm_start(job)
  store.fill(missing, writer)
  unload(weak)
  if not rl.started:
    job.evaluate_before()

  source = PrefixedSource(job.method.source, store.prefix_of, probability)
  method = dataclasses.replace(job.method, source=source, hooks=[source.log, *job.method.hooks])
  train_rl(job.run, rl, method, config)
  return job.finish()


def _may_get_a_prefix(job: Job, probability: float) -> Iterable[Example]:
  """Replays the draws, unless another source or a collector's refills could change them."""
  source, rollout = job.method.source, job.config.rollout
  if type(source) is not UniformSource or type(job.method.collector) is not GroupCollector:
    return job.examples if probability else ()
  count, batches = rollout.prompts_per_step, job.config.rl.steps + rollout.max_staleness
  return (
    example
    for run in map(job.run.at_step, range(batches))
    for example, won in zip(
      source.examples(count, run), tosses(count, probability, run), strict=True
    )
    if won
  )


def _check_start_remains(job: Job, rl_started: bool) -> None:
  supervised = job.stage("supervised", job.config.supervised.steps)
  if rl_started and supervised.steps and not supervised.started:
    raise UserError(
      "More prefixes are needed, and the policy that RL started from must score them, but "
      f"{job.workdir.checkpoints / 'supervised'} is gone. Restore it, or choose a new workdir."
    )
