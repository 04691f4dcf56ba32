"""Copies a run's metrics to Weights & Biases, if `log.wandb_project` asks for that."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from rl_lm.checkpoints import bucket, files, sharing
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.config import flatten
from rl_lm.errors import UserError
from rl_lm.extras import missing, package_folder

_FINISH_SECONDS = 60.0  # Left to itself, W&B waits for ever for a network that is down.


class WandbLog:
  """Does nothing outside `running`, on any host but the first, or once W&B has failed."""

  def __init__(self, config: ConfigDict, workdir: Workdir) -> None:
    self._config, self._workdir = config, workdir
    self._run: Any = None
    self._failed = False
    self._defined: set[str] = set()
    if config.log.wandb_project and not sharing.first(lambda: bool(package_folder("wandb"))):
      raise missing("wandb", "Unless it is '', log.wandb_project needs the package wandb.")

  @contextlib.contextmanager
  def running(self) -> Iterator[None]:
    """Opens the workdir's W&B run, which is a new one unless training resumes."""
    if self._config.log.wandb_project:
      self._open()
    status = 1
    try:
      yield
      status = 0
    finally:
      run, self._run = self._run, None
      if run:
        with self._tolerating():
          run.finish(exit_code=status)

  def write(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
    """Adds a step's metrics. Those of any stage but `rl` get its name as a prefix."""
    if not self._run or self._failed:
      return
    prefix = "" if stage == "rl" else f"{stage}/"
    with self._tolerating():
      values = {prefix + name: float(x) for name, x in metrics.items()}
      # W&B's own counter cannot go back, as a resume does, so the step is a metric too.
      for name in sorted(values.keys() - self._defined):
        if "*" not in name:  # W&B would take it for a pattern.
          self._run.define_metric(name, step_metric=f"{prefix}step")
      self._defined |= values.keys()
      self._run.log({f"{prefix}step": step, **values})

  def write_results(self, results: Mapping[str, Any] | None) -> None:
    """Puts the numbers of `eval.json` in the run's summary."""
    if self._run and not self._failed:
      with self._tolerating():
        found = {f"test/{key}".replace(".", "/"): x for key, x in flatten(results or {})}
        self._run.summary.update({key: x for key, x in found.items() if isinstance(x, float)})

  @sharing.by_first
  def _open(self) -> None:
    path, record = self._workdir.path, self._workdir.path / "wandb" / "run.json"
    if not (self._workdir.has_checkpoint and record.exists()):
      files.write_json(record, {"id": uuid.uuid4().hex})
    identity = files.read_json(record).get("id")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    with self._tolerating():
      import wandb

      try:
        self._run = wandb.init(
          project=self._config.log.wandb_project,
          id=identity,
          name=os.environ.get("WANDB_NAME") or f"{path.parent.name}/{path.name}",
          dir=None if bucket.holds(path) else path,
          config=self._config.to_dict(),
          resume="allow",
          reinit="create_new",  # The caller may have a W&B run of their own open.
          settings=wandb.Settings(console="off", finish_timeout=_FINISH_SECONDS),
        )
      except wandb.Error as error:
        refusals = wandb.errors.UsageError, wandb.errors.AuthenticationError
        # When the server turns a key down, only the message tells that from an outage.
        if not (isinstance(error, refusals) or re.search(r"error 40[13]\b", str(error))):
          raise
        raise UserError(
          f"Weights & Biases refused to start: {error}\nMend that, set WANDB_MODE=offline, or set "
          "log.wandb_project to ''."
        ) from None

  @contextlib.contextmanager
  def _tolerating(self) -> Iterator[None]:
    try:
      yield
    except UserError:
      raise
    except Exception as error:
      if not self._failed:
        logging.warning("Weights & Biases failed, and gets nothing more of this run: %r", error)
      self._failed = True
