"""The RL loop. It never asks which method it is running."""

import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.optim import iso_metrics
from rl_lm.rollout.seams import Annotator
from rl_lm.rollout.seeds import Stream
from rl_lm.rollout.wrappers import is_aside
from rl_lm.training.failures import RewardFailures
from rl_lm.training.learner import Learner
from rl_lm.training.method import Method
from rl_lm.training.metrics import means, rollout_metrics, sample_records
from rl_lm.training.pipeline import Pipeline
from rl_lm.training.run import Run
from rl_lm.training.stage import Stage
from rl_lm.types import Advantage, Episode, Group


def train_rl(run: Run, stage: Stage, method: Method, config: ConfigDict) -> None:
  """Takes the stage's remaining steps: sample, score, weigh, update."""
  limit = config.rollout.max_new_tokens
  learner = Learner(run, method.objective, method.optimizer, run.temperature, limit, method.model)
  seams = [method.source, method.collector, method.advantage, *method.annotators, *method.hooks]
  check_rewards = RewardFailures(config.reward.patience, stage.steps)
  pipeline = Pipeline(run, method, config.rollout, learner.sampler_head)
  with pipeline.running(), stage.run(learner, [*seams, *method.stateful], pipeline) as steps:
    for step in steps:
      started = time.perf_counter()
      with stage.reading():
        sampled, sampler_head = pipeline.next_batch()
        check_rewards(sampled, step)
        method.source.observe(sampled)
        sample_seconds = time.perf_counter() - started
        aside = [group for group in sampled if is_aside(group)]
        if groups := [group for group in sampled if not is_aside(group)]:
          for annotator in method.annotators:
            groups = _annotated(groups, annotator, run)
          groups = _with_advantages(groups, method.advantage)
        _check_hosts_agree(groups, run)

      tallies = []
      for minibatch in _minibatches(groups, config.rl.minibatches, config.rl.epochs, run):
        tallies += learner.update(minibatch, sampler_head)
      jax.block_until_ready(run.params)
      run.step = step
      pipeline.end_step()

      metrics = rollout_metrics(groups + aside, step - 1) | means(tallies)
      metrics |= {"sample_seconds": sample_seconds, "step_seconds": time.perf_counter() - started}
      metrics |= {k: float(x) for k, x in iso_metrics(run.optimizer_states[method.model]).items()}
      for hook in method.hooks:
        metrics |= hook(run, metrics) or {}
      stage.log(metrics, sample_records(groups + aside, config.log.groups))


def _with_advantages(groups: Sequence[Group], advantage: Advantage) -> list[Group]:
  def columns(result: Any) -> dict[str, np.ndarray]:
    named = result if isinstance(result, Mapping) else {"advantage": result}
    return {name: np.asarray(values, np.float32) for name, values in named.items()}

  return [
    [episode.with_columns(**columns(result)) for episode, result in zip(*pair, strict=True)]
    for pair in zip(groups, advantage(groups), strict=True)
  ]


def _check_hosts_agree(groups: Sequence[Group], run: Run) -> None:
  """Each host gives its devices their part of the batch, so a difference would pass unseen."""

  def digest() -> bytes:
    found = hashlib.sha256(repr(run.coefficients).encode())
    for episode in (episode for group in groups for episode in group):
      for values in (np.array(episode.context), episode.tokens, *episode.columns.values()):
        found.update(values.tobytes())
    return found.digest()

  hosts.check_same(
    f"the batch of step {run.step + 1}. Only rewards and environments may depend on the host, the "
    "clock or unseeded random numbers. Seed the others from run.seed and run.step.",
    digest,
  )


def _annotated(groups: Sequence[Group], annotator: Annotator, run: Run) -> list[Group]:
  columns = annotator([episode for group in groups for episode in group], run)
  values = {name: iter(column) for name, column in columns.items()}
  return [
    [episode.with_columns(**{name: next(v) for name, v in values.items()}) for episode in group]
    for group in groups
  ]


def _minibatches(
  groups: Sequence[Group], count: int, epochs: int, run: Run
) -> Iterator[list[Episode]]:
  """Deals out whole groups, so that prompts stay shared. Unscored episodes are left out."""
  random = np.random.default_rng((run.seed, Stream.MINIBATCHES, run.step))
  for _ in range(epochs):
    for indices in np.array_split(random.permutation(len(groups)), count):
      if scored := [e for i in sorted(indices) for e in groups[i] if e.score.total is not None]:
        yield scored
