"""The RL loop. It never asks which method it is running."""

import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

from rl_lm.rollout.seeds import Stream
from rl_lm.rollout.wrappers import is_aside
from rl_lm.training.ahead import BatchesAhead
from rl_lm.training.batches import Batches
from rl_lm.training.columns import annotated, check_hosts_agree, with_advantages
from rl_lm.training.failures import RewardFailures
from rl_lm.training.learner import Learner
from rl_lm.training.method import Method
from rl_lm.training.metrics import means, rollout_metrics, sample_records
from rl_lm.training.run import Run
from rl_lm.training.stage import Stage
from rl_lm.types import Episode, Group


def train_rl(run: Run, stage: Stage, method: Method, config: ConfigDict) -> None:
  """Takes the stage's remaining steps: sample, score, weigh, update."""
  limit = config.rollout.max_new_tokens
  learner = Learner(run, method.objective, method.optimizer, run.temperature, limit, method.model)
  seams = [method.source, method.collector, method.advantage, *method.annotators, *method.hooks]
  check_rewards = RewardFailures(config.reward.patience, stage.steps)
  kind = BatchesAhead if config.rollout.max_staleness else Batches
  batches = kind(run, method, config.rollout, learner.sampler_head)
  with batches.running(), stage.run(learner, [*seams, *method.stateful], batches) as steps:
    for step in steps:
      started = time.perf_counter()
      with stage.reading():
        sampled, sampler_head = batches.next()
        check_rewards(sampled, step)
        method.source.observe(sampled)
        sample_seconds = time.perf_counter() - started
        aside = [group for group in sampled if is_aside(group)]
        if groups := [group for group in sampled if not is_aside(group)]:
          for annotator in method.annotators:
            groups = annotated(groups, annotator, run)
          groups = with_advantages(groups, method.advantage)
        check_hosts_agree(groups, run)

      tallies = []
      for minibatch in _minibatches(groups, config.rl.minibatches, config.rl.epochs, run):
        tallies += learner.update(minibatch, sampler_head)
      jax.block_until_ready(run.params)
      run.step = step
      batches.end_step()

      metrics = rollout_metrics(groups + aside, step - 1) | means(tallies)
      metrics |= {"sample_seconds": sample_seconds, "step_seconds": time.perf_counter() - started}
      for hook in method.hooks:
        metrics |= hook(run, metrics) or {}
      stage.log(metrics, sample_records(groups + aside, config.log.groups))


def _minibatches(
  groups: Sequence[Group], count: int, epochs: int, run: Run
) -> Iterator[list[Episode]]:
  """Deals out whole groups, so that prompts stay shared. Unscored episodes are left out."""
  random = np.random.default_rng((run.seed, Stream.MINIBATCHES, run.step))
  for _ in range(epochs):
    for indices in np.array_split(random.permutation(len(groups)), count):
      if scored := [e for i in sorted(indices) for e in groups[i] if e.score.total is not None]:
        yield scored
