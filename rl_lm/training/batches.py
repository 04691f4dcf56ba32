"""Brings the RL loop its batches. `ahead.py` has the kind that samples while the learner trains."""

import contextlib
from collections.abc import Callable, Iterator

import jax
from ml_collections import ConfigDict

from rl_lm.checkpoints.store import Checkpoint
from rl_lm.training.contracts import checked_examples
from rl_lm.training.method import Method
from rl_lm.training.run import Run
from rl_lm.types import Group, PyTree


class Batches:
  """Samples and scores each batch when it is due, with the present weights.

  Args:
    run: The models.
    method: Has the prompt source and the collector.
    rollout: That section of the config.
    sampler_head: Copies the policy's output head, or gives None if the objective needs none.
  """

  def __init__(
    self, run: Run, method: Method, rollout: ConfigDict, sampler_head: Callable[[], PyTree]
  ) -> None:
    self._run, self._method, self._sampler_head = run, method, sampler_head
    self._prompts = rollout.prompts_per_step

  @contextlib.contextmanager
  def running(self) -> Iterator[None]:
    """Within it, a collector may ask the prompt source for more."""
    self._run.source = source = self._method.source
    try:
      yield
    finally:
      self._run.source = None
      if stop_workers := getattr(source, "stop_workers", None):
        stop_workers()

  def next(self) -> tuple[list[Group], jax.Array | None]:
    """Returns the scored groups for step `run.step`, and their sampler's head."""
    examples = checked_examples(self._method.source.examples(self._prompts, self._run))
    return list(self._method.collector(examples, self._run)), self._sampler_head()

  def end_step(self) -> None:
    """Is called once the batch has been trained on."""

  def in_flight(self) -> tuple[dict[str, PyTree], dict[str, bytes]]:
    """Returns the arrays and the files by which a checkpoint holds any batches sampled ahead."""
    return {}, {}

  def restore(self, checkpoint: Checkpoint) -> None:
    """Takes those up again. The run is already restored."""
