"""Brings the RL loop its batches, sampling and scoring up to `rollout.max_staleness` steps ahead.

With staleness s, batch k is sampled by the weights of step max(0, k - s), however fast the workers
are. So no result depends on the clock. See docs/asyncflow.md.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import NamedTuple

import jax
from absl import logging
from ml_collections import ConfigDict

from rl_lm import cluster, hosts
from rl_lm.checkpoints.store import Checkpoint
from rl_lm.rollout import episode_bytes
from rl_lm.rollout.pending import PendingGroup, score_in_background
from rl_lm.rollout.queue import ExperienceQueue
from rl_lm.rollout.seams import Stateful
from rl_lm.rollout.workers import Worker
from rl_lm.training.batches import Batches
from rl_lm.training.contracts import checked_examples
from rl_lm.training.failures import mostly_failed
from rl_lm.training.method import Method
from rl_lm.training.run import Run
from rl_lm.training.run_ahead import RunAhead
from rl_lm.types import Group, PyTree, needs_reference

_EPISODES, _HEADS = "in_flight.msgpack", "in_flight.heads"


class _Flight(NamedTuple):
  """A batch that is not yet trained on, and the output head of the weights that sampled it."""

  groups: Future[Sequence[Group]]
  sampler_head: jax.Array | None


class BatchesAhead(Batches):
  """Keeps later batches under way, on a worker that samples and one that scores."""

  def __init__(
    self, run: Run, method: Method, rollout: ConfigDict, sampler_head: Callable[[], PyTree]
  ) -> None:
    super().__init__(run, method, rollout, sampler_head)
    self._staleness, self._queue = rollout.max_staleness, ExperienceQueue()
    self._flights: dict[int, _Flight] = {}
    self._keeps_state = any(isinstance(s, Stateful) for s in (method.collector, *method.stateful))
    self._models = ["policy", *["reference"] * needs_reference(method.collector, *method.stateful)]

  @contextlib.contextmanager
  def running(self) -> Iterator[None]:
    """Starts the workers, and stops them at the end of the block."""
    run = self._run
    # One thread dispatches to a mesh, or the hosts could run its programs in different orders.
    self._sampling = Worker("sampling", threaded=run.samples_apart)
    self._scoring = Worker("scoring", threaded=True)
    run.workers = [self._sampling, self._scoring]
    patience: float | None = 5
    with super().running():
      try:
        yield
        patience = None  # An evaluation may be about to use the sampler and the reward.
        if hosts.count() > 1:  # They could not all break off at one place.
          run.wait_for_workers()
      finally:
        run.workers = []
        for batch in range(run.step, run.step + self._staleness + 1):
          self._queue.fail(batch, CancelledError())
        self._sampling.stop(patience)
        self._scoring.stop(patience and 1)

  def next(self) -> tuple[list[Group], jax.Array | None]:
    step = self._run.step
    for batch in range(step, step + self._staleness + 1):
      if batch not in self._flights:
        self._start(batch)
    groups = [rows.columns["kept"] for rows in self._queue.consume("train", ["kept"], step)]
    return groups, self._flights[step].sampler_head

  def end_step(self) -> None:
    """Frees the batch that has just been trained on."""
    del self._flights[self._run.step - 1]
    self._queue.clear(self._run.step - 1)
    if self._keeps_state:  # It is about to be read, and hooks may change it.
      self._run.wait_for_workers()

  def in_flight(self) -> tuple[dict[str, PyTree], dict[str, bytes]]:
    step, batches = self._run.step, []
    flights = [self._flights[b] for b in range(step, step + self._staleness) if b in self._flights]
    try:
      for flight in flights:
        batches.append(self._to_save(flight.groups.result()))
    except Exception:
      logging.warning("Step %d's batch failed. A resume samples it anew.", step + len(batches) + 1)
    count = min(hosts.gather(len(batches)))
    heads = [flight.sampler_head for flight in flights[:count] if flight.sampler_head is not None]
    return {_HEADS: heads} if heads else {}, {_EPISODES: episode_bytes.to_bytes(batches[:count])}

  def restore(self, checkpoint: Checkpoint) -> None:
    batches = episode_bytes.from_bytes(checkpoint.attachment(_EPISODES))
    heads = [self._sampler_head()] * len(batches)
    if heads and heads[0] is not None:
      like = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in heads]
      heads = checkpoint.load({_HEADS: like})[_HEADS]
    for batch, (groups, head) in enumerate(zip(batches, heads, strict=True), self._run.step):
      collect = functools.partial(self._scored, batch, groups)
      self._flights[batch] = _Flight(self._submit(batch, collect), head)

  def _start(self, batch: int) -> None:
    run = self._run
    examples = checked_examples(self._method.source.examples(self._prompts, run.at_step(batch)))
    score = functools.partial(score_in_background, self._queue, self._scoring, batch)
    handle = RunAhead(run, batch, score, self._models)
    groups = self._submit(batch, lambda: self._method.collector(examples, handle))
    self._flights[batch] = _Flight(groups, self._sampler_head())

  def _submit(self, batch: int, collect: Callable[[], Sequence[Group]]) -> Future[Sequence[Group]]:
    def sample() -> Sequence[Group]:
      try:
        groups = list(collect())
      except BaseException as error:
        self._queue.fail(batch, error)
        # If this host alone has failed, the others' workers would wait for it for ever.
        if (
          self._sampling.threaded
          and isinstance(error, Exception)
          and not hosts.all_arrive(f"sampling/{batch}")
        ):
          cluster.end_all(error)
        raise
      self._scoring.submit(lambda: deliver(groups))
      return groups

    def deliver(groups: Sequence[Group]) -> None:
      try:
        for group in groups:
          self._queue.add(batch, kept=list(group))
      except BaseException as error:
        self._queue.fail(batch, error)
      self._queue.end(batch)

    return self._sampling.submit(sample)

  def _to_save(self, groups: Sequence[Group]) -> list[list[PyTree]]:
    """Leaves out scores that a resume can compute, so that a save need not wait for them."""
    own = [g for g in groups if isinstance(g, PendingGroup) and g.reward is self._method.reward]
    if len(own) == len(groups) and not self._keeps_state:
      return [list(group.unscored) for group in own]
    return [list(group) for group in groups]

  def _scored(self, batch: int, groups: Sequence[Group]) -> Sequence[Group]:
    """Scores a saved batch that has no scores, or whose reward failed and may now be mended."""
    if self._method.reward is None or not mostly_failed(groups):
      return groups
    return score_in_background(
      self._queue, self._scoring, batch, self._method.reward, groups, len(groups)
    )
