"""What every stage does round its steps: resume, log, show progress, save and stop."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts, signals
from rl_lm.checkpoints.store import Checkpoint
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.training.batches import Batches
from rl_lm.training.best import Best
from rl_lm.training.evaluator import forget_evaluations
from rl_lm.training.learner import Learner
from rl_lm.training.logs import Logs
from rl_lm.training.progress import progress_bar
from rl_lm.training.state import State
from rl_lm.training.wandb_log import WandbLog
from rl_lm.types import PyTree

_SHOWN = ("reward", "entropy", "acceptance", "loss")


class Resumable(Protocol):
  """What a stage saves and restores. For a language model it is a `State`, which explains each."""

  @property
  def step(self) -> int: ...
  def start(self) -> None: ...
  def restore(self, checkpoint: Checkpoint) -> None: ...
  def record(self) -> dict[str, Any]: ...
  def trees(self) -> dict[str, PyTree]: ...
  def attachments(self) -> dict[str, bytes]: ...


class Stage:
  """One resumable part of a run, with its own checkpoints and logs.

  Attributes:
    name: Of its folder under `checkpoints/`. The logs of `rl` are at the top of the workdir, and
      any other stage's in a folder of its name.
    steps: How many steps it takes, unless a seam's attribute `ends_stage` comes true sooner.
  """

  def __init__(
    self, workdir: Workdir, name: str, steps: int, config: ConfigDict, wandb: WandbLog | None = None
  ) -> None:
    self.name, self.steps, self._workdir, self._config = name, steps, workdir, config
    self._wandb = wandb
    self._write: Future[None] | None = None
    self._has_reading_part = False
    self._record: dict[str, Any] = {}  # Of the last finished step.
    self._at_rest = False  # Whether the arrays are still that step's.

  @property
  def started(self) -> bool:
    """Whether it has a checkpoint to resume from."""
    return bool(self._workdir.store.steps(self.name))

  def run(
    self, learner: Learner, seams: Sequence[object] = (), batches: Batches | None = None
  ) -> contextlib.AbstractContextManager[Iterator[int]]:
    """Like `run_state`, for the learner's models and the seams that keep state."""
    return self.run_state(State(learner, seams), seams, batches)

  @contextlib.contextmanager
  def run_state(
    self, state: Resumable, seams: Sequence[object] = (), batches: Batches | None = None
  ) -> Iterator[Iterator[int]]:
    """Starts or resumes, and gives the numbers of the steps left, from 1.

    A signal waits for the end of the step, except within `reading`. Whatever stops the stage
    between steps or within `reading`, the steps that it has finished are saved.
    """
    self._batches, self._seams = batches, seams
    self._open(state)
    with signals.deferred(), progress_bar(self.name, self.steps, state.step) as self._bar:
      try:
        yield self._steps()
      except BaseException:
        step = self._record.get("step", 0)
        if self._at_rest and step > max(self._saved, 0) and hosts.all_arrive(f"{self.name}/{step}"):
          self._save()
          self._wait()
          logging.warning("Saved step %d of the %s stage.", self._saved, self.name)
        raise
      finally:
        self._wait()

  @contextlib.contextmanager
  def reading(self) -> Iterator[None]:
    """Marks the first part of a step, which changes no weights.

    So a checkpoint can be written meanwhile without a copy, and a signal can cut the part short.
    """
    self._has_reading_part = self._at_rest = True
    with signals.deferred(False):
      yield
    self._wait()  # The update is about to reuse the memory that the writer reads.
    self._at_rest = False

  def log(self, metrics: Mapping[str, float], samples: Iterable[Mapping[str, Any]] = ()) -> None:
    """Writes the line of the step that has just ended, and its samples."""
    step = self._state.step
    self._logs.write(step, metrics, samples)
    if self._wandb:
      self._wandb.write(self.name, step, metrics)
    self._bar.set_postfix({k: float(metrics[k]) for k in _SHOWN if k in metrics}, refresh=False)
    self._best.offer(step, metrics, self._is_due(step), self._config)

  def _open(self, state: Resumable) -> None:
    workdir, self._state = self._workdir, state
    if self.started:
      checkpoint = workdir.store.recover(self.name)
      state.restore(checkpoint)
      if self._batches:
        self._batches.restore(checkpoint)
      self._number, self._saved = checkpoint.record["stage_number"], state.step
      self._best = Best(**checkpoint.record["best"])
      # A kill may have come between a save and its pruning.
      workdir.store.prune(self.name, self._config.checkpoint.keep, self._best.step)
    else:
      state.start()
      self._number = len({checkpoint.path.parent for checkpoint in workdir.store.all()})
      self._saved, self._best = -1, Best()
    folder = workdir.path if self.name == "rl" else workdir.path / self.name
    self._logs = Logs(folder, workdir.tensorboard / self.name, state.step)
    if self.name == "rl":
      forget_evaluations(workdir.evaluations, after=state.step)

  def _steps(self) -> Iterator[int]:
    self._finish(self._state.step)
    for step in range(self._state.step + 1, self.steps + 1):
      if self._is_ended():
        return
      with signals.deferred(False):
        hosts.check_stop()  # Here a signal that was held back takes effect.
      if not self._has_reading_part:
        self._wait()
      self._at_rest = False
      with contextlib.ExitStack() as stack:
        if step == self._config.log.profile_step:
          stack.enter_context(self._workdir.profile(self.name))
        yield step
      self._finish(step)
      self._bar.update()

  def _is_due(self, step: int) -> bool:
    every = self._config.checkpoint.every
    return step == self.steps or self._is_ended() or bool(every and step and step % every == 0)

  def _is_ended(self) -> bool:
    return any(getattr(seam, "ends_stage", False) for seam in self._seams)

  def _finish(self, step: int) -> None:
    best = dataclasses.asdict(self._best)
    self._record = self._state.record() | {"stage_number": self._number, "best": best}
    self._at_rest = True
    if step > self._saved and (self._is_due(step) or step == self._best.step):
      self._save()

  def _save(self) -> None:
    self._wait()
    self._saved, keep = self._record["step"], self._config.checkpoint.keep
    trees, attachments = self._batches.in_flight() if self._batches else ({}, {})
    attachments |= self._state.attachments()
    self._write = self._workdir.store.save(
      self.name, self._state.trees() | trees, self._record, keep, self._logs.sync, attachments
    )

  def _wait(self) -> None:
    """Waits for the background write, and raises its error."""
    write, self._write = self._write, None
    if write:
      write.result()
