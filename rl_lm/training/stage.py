"""What every stage does round its steps: resume, log, show progress and save."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import tensorboardX
from ml_collections import ConfigDict

from rl_lm.checkpoints.store import CheckpointStore
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import UserError
from rl_lm.rollout.seams import Stateful
from rl_lm.training.learner import Learner
from rl_lm.training.progress import progress_bar

_SHOWN = ("reward", "entropy", "acceptance", "loss")


class Stage:
  """One resumable part of a run, with its own checkpoints and logs.

  Attributes:
    name: Of its folder under `checkpoints/`. The logs of `rl` are at the top of the workdir, and
      any other stage's in a folder of its name.
    steps: How many steps it takes.
  """

  def __init__(self, workdir: Workdir, name: str, steps: int, config: ConfigDict) -> None:
    self.name, self.steps, self._workdir = name, steps, workdir
    self._save_every, self._profile_step = config.checkpoint.every, config.log.profile_step
    self.store = CheckpointStore(workdir.checkpoints / name, config.checkpoint.keep)
    self._logs = workdir.path if name == "rl" else workdir.path / name
    self._tensorboard = workdir.tensorboard / name
    self._writer: Any = None
    self._bar: Any = None

  @property
  def started(self) -> bool:
    """Whether it has a checkpoint to resume from."""
    return bool(self.store.steps())

  def run(self, learner: Learner, seams: Sequence[object] = ()) -> Iterator[int]:
    """Yields the number of each step left, from 1, and saves when that step's work is done."""
    self._learner = learner
    self._stateful = [seam for seam in seams if isinstance(seam, Stateful)]
    self._cut_logs(self._resume() if self.started else self._start())
    run = learner.run
    if run.step == self.steps:
      if not self.started:
        self.save()
      return
    with (
      tensorboardX.SummaryWriter(str(self._tensorboard), purge_step=run.step + 1) as self._writer,
      progress_bar(self.name, self.steps, run.step) as self._bar,
    ):
      for step in range(run.step + 1, self.steps + 1):
        with jax.profiler.trace(self._tensorboard) if step == self._profile_step else nullcontext():
          yield step
        if step == self.steps or (self._save_every and step % self._save_every == 0):
          self.save()
        self._bar.update()

  def log(self, metrics: Mapping[str, float], samples: Iterable[Mapping[str, Any]] = ()) -> None:
    """Writes the line of the step that has just ended, and its samples."""
    step = self._learner.run.step
    finite = {name: float(x) for name, x in metrics.items() if math.isfinite(x)}
    for name, value in finite.items():
      self._writer.add_scalar(name, value, step)
    self._bar.set_postfix({name: finite[name] for name in _SHOWN if name in finite}, refresh=False)
    # JSON has no NaN, and a count should stay a whole number.
    line = {name: x if isinstance(x, int) else finite.get(name) for name, x in metrics.items()}
    for path, records in zip(self._log_files(), ([line], samples), strict=True):
      with path.open("a") as file:
        file.writelines(json.dumps({"step": step, **record}) + "\n" for record in records)

  def save(self) -> None:
    """Saves the models, the optimizer, the stateful seams and how long the logs are."""
    run = self._learner.run
    trees = {f"{name}.params": params for name, params in run.params.items()}
    if jax.tree.leaves(state := run.optimizer_states["policy"]):  # Orbax refuses an empty tree.
      trees["policy.optimizer"] = state
    record = {
      "stage_number": self._number,
      "step": run.step,
      "models": list(run.params),
      "coefficients": {name: float(value) for name, value in run.coefficients.items()},
      "seams": [seam.get_state() for seam in self._stateful],
      "log_sizes": [path.stat().st_size for path in self._log_files()],
    }
    self.store.save(run.step, trees, record)

  def _start(self) -> list[int]:
    learner, run = self._learner, self._learner.run
    self._number = len(self._workdir.started_stages())
    run.step, run.coefficients = 0, dict(learner.objective.coefficients)
    run.optimizer_states.clear()
    run.optimizer_states["policy"] = learner.init_state(run.params["policy"])
    if learner.objective.needs_reference:
      run.params["reference"] = jax.tree.map(jnp.copy, run.params["policy"])
    return [0, 0]

  def _resume(self) -> list[int]:
    run, state, record = self._learner.run, self._learner.abstract_state, self.store.record()
    self._number = record["stage_number"]
    run.params.clear()  # Frees their memory before the saved ones arrive.
    abstract = {f"{name}.params": run.abstract_params for name in record["models"]}
    trees = self.store.load(
      abstract | ({"policy.optimizer": state} if jax.tree.leaves(state) else {})
    )
    run.params |= {name: trees[f"{name}.params"] for name in record["models"]}
    run.optimizer_states = {"policy": trees.get("policy.optimizer", state)}
    run.step, run.coefficients = record["step"], record["coefficients"]
    if len(record["seams"]) != len(self._stateful):
      raise UserError("Resume with the same sources, collectors and hooks as the saved run had.")
    for seam, saved in zip(self._stateful, record["seams"], strict=True):
      seam.set_state(saved)
    return record["log_sizes"]

  def _log_files(self) -> list[Path]:
    return [self._logs / "metrics.jsonl", self._logs / "samples.jsonl"]

  def _cut_logs(self, sizes: Sequence[int]) -> None:
    """Drops the lines of steps after the checkpoint, which are about to run again."""
    self._logs.mkdir(parents=True, exist_ok=True)
    for path, size in zip(self._log_files(), sizes, strict=True):
      if not path.exists():
        path.touch()
      elif path.stat().st_size > size:
        os.truncate(path, size)
