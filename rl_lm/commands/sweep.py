"""`--mode=sweep`, and `rl_lm.sweep`: runs arms by seeds. Every study is such a sweep."""

import collections
import contextlib
import copy
import dataclasses
import hashlib
import json
import math
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints import bucket, files, guards, lease, sharing
from rl_lm.checkpoints.lock import locked
from rl_lm.checkpoints.warm_starts import copy_warm_start, describe_warm_start
from rl_lm.commands import resolve
from rl_lm.commands.train import train
from rl_lm.config import changed, load_config
from rl_lm.errors import UserError
from rl_lm.evaluation.studies import Figures, Study, read_metric
from rl_lm.rollout.seams import Stateful

Arm: TypeAlias = Mapping[str, Any] | ConfigDict | Callable[[Path, int], Figures]
_DONE = "trial.json"


@dataclasses.dataclass(frozen=True)
class _Trial:
  """One arm with one seed. Its `work` is a config to train, or the arm's function."""

  arm: str
  seed: int
  folder: Path
  work: Any
  seams: Mapping[str, Any]

  @property
  def trains(self) -> bool:
    return isinstance(self.work, ConfigDict)

  @sharing.by_first
  def digest(self) -> str:
    """Sums up what the trial depends on. If that changes, `train` decides whether it may."""
    if not self.trains:
      return "function"
    parts = [self.work.to_dict(), self.stamps(""), sorted(self.seams)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

  @sharing.by_first
  def stamps(self, key: str) -> list[list[float]]:
    """Returns the size and time of each local file that a config key starting with `key` names."""
    paths = [Path(path) for name, path in guards.local_inputs(self.work) if name.startswith(key)]
    found = (file for path in paths for file in (path, *sorted(path.glob("*"))) if file.is_file())
    return [[stat.st_size, stat.st_mtime] for stat in map(os.stat, found)]

  @sharing.by_first
  def record(self) -> dict[str, Any]:
    """Returns what was noted when it last started or finished."""
    return files.read_json(self.folder / _DONE) if (self.folder / _DONE).exists() else {}

  def is_done(self) -> bool:
    return self.record().get("digest") == self.digest()


def sweep(
  config: ConfigDict | str | Path,
  folder: str | Path,
  arms: Mapping[str, Arm],
  seeds: Sequence[int] = (0, 1, 2),
  figures: Callable[[Path], Figures] | None = None,
  **seams: Any,
) -> Study:
  """Runs each arm with each seed in `folder/ARM/seed_N`, and writes a table and a plot.

  Called again, it skips the finished trials and resumes the others. Processes that make the same
  call share the trials out, and each returns once all are done.

  Args:
    config: What the arms change: a config, or the name or file of one.
    folder: For the trials' workdirs, `study.md`, `study.json` and `study.png`.
    arms: By name. An arm is dotted keys with their values, or a whole config, or a function of a
      folder and a seed that does its own work and returns named numbers.
    seeds: Each is the `seed` of one run of every arm.
    figures: Reads named numbers from a finished workdir. By default, `main_figures`.
    **seams: For `rl_lm.train`, such as `reward`. Each trial starts from their present state.
  """
  config = config if isinstance(config, ConfigDict) else load_config(config)
  root = bucket.as_path(folder)
  trials = _plan(config, root, arms, seeds, seams)
  stateful = [seam for seam in jax.tree.leaves(seams) if isinstance(seam, Stateful)]
  states = [copy.deepcopy(seam.get_state()) for seam in stateful]
  _check_is_free(root)
  while waiting := [trial for trial in trials if not trial.is_done()]:
    for trial in waiting:
      with _turn(root, f"{trial.folder.parent.name}.{trial.seed}") as mine:
        if mine and not trial.is_done():
          for seam, state in zip(stateful, states, strict=True):
            seam.set_state(copy.deepcopy(state))
          _run(trial, trials)
    if not all(trial.is_done() for trial in waiting):
      time.sleep(1)  # Other processes have the rest, and may yet be killed.

  found: dict[str, dict[int, Figures]] = collections.defaultdict(dict)
  folders: dict[str, dict[int, Path]] = collections.defaultdict(dict)
  for trial in trials:
    folders[trial.arm][trial.seed] = trial.folder
    found[trial.arm][trial.seed] = (
      _numbers(trial, (figures or main_figures)(trial.folder))
      if trial.trains
      else trial.record()["figures"]
    )
  study = Study(dict(found), dict(folders))
  with _turn(root, "study") as mine:
    if mine:
      study.save(root)
  return study


def main_figures(workdir: Path) -> Figures:
  """Returns the first test set's results, the mean reward over the last tenth of RL, and its cost.

  A recipe that is judged by other numbers leaves them in `figures.json`.
  """
  if files.exists(own := workdir / "figures.json"):
    return files.read_json(own)
  found = {}
  if files.exists(workdir / "eval.json"):
    results = files.read_json(workdir / "eval.json")
    own_scale = ["reward"] if "reward" in results.get("gain", {}) else []
    for name in (*own_scale, "score", "correct", "wrong", "abstain"):
      found[name] = results["after"][name]
    for name in (*own_scale, "score"):
      found[f"{name}_before"] = results.get("before", {}).get(name)
  if rewards := list(read_metric(workdir, "reward").values()):
    found["train_reward"] = statistics.fmean(rewards[-math.ceil(len(rewards) / 10) :])
    found["completion_tokens"] = sum(read_metric(workdir, "completion_tokens").values())
  return found


def _plan(
  config: ConfigDict,
  root: Path,
  arms: Mapping[str, Arm],
  seeds: Sequence[int],
  seams: Mapping[str, Any],
) -> list[_Trial]:
  """Checks every arm's keys and values, so that a slip in the last does not show hours later."""
  if not isinstance(arms, Mapping) or not arms:
    raise UserError(
      "A sweep needs named arms, such as {'slow': {'optimizer.learning_rate': 1e-6}}."
    )
  if not seeds or len(set(seeds)) < len(seeds) or any(type(seed) is not int for seed in seeds):
    raise UserError(f"The seeds must be different whole numbers, such as 0,1,2, but are {seeds}.")
  trials = []
  for name, arm in arms.items():
    for seed in seeds:
      try:
        work = arm if callable(arm) else _config_of(config, arm, seed)
        if not callable(work):
          resolve.objective_of(work, seams.get("objective"))
          if not seams.get("optimizer"):
            resolve.optimizer_of("optimizer", work.optimizer, work.rl.steps)
      except UserError as error:
        raise UserError(f"In the arm {name!r}: {error}") from None
      trials.append(_Trial(name, seed, root / _folder_name(name) / f"seed_{seed}", work, seams))
  return trials


def _config_of(config: ConfigDict, arm: Any, seed: int) -> ConfigDict:
  if isinstance(arm, ConfigDict):
    return changed(arm, {"seed": seed})
  if not isinstance(arm, Mapping):
    raise UserError(f"{arm!r} is not a dict of config keys, a config or a function.")
  if "seed" in arm:
    raise UserError("The seeds of the sweep set `seed`. Name them there, or with --seeds.")
  return changed(config, {**arm, "seed": seed})


def _folder_name(arm: str) -> str:
  """Returns the name itself if it is safe in a path, in a bucket and in a list of paths."""
  if not isinstance(arm, str):
    raise UserError(f"The name of an arm must be a string, but one is {arm!r}.")
  safe = re.sub(r"[^\w.=+@-]+|^\.|^(study|report)\.", "_", arm, flags=re.ASCII)[:100]
  return (
    safe
    if safe and safe == arm
    else f"{safe}-{hashlib.sha256(ascii(arm).encode()).hexdigest()[:6]}"
  )


@sharing.by_first
def _check_is_free(root: Path) -> None:
  if (root / "checkpoints" / "run.json").exists():
    raise UserError(f"{root} is the workdir of one run. Give the sweep a folder of its own.")
  record = root / "study.json"
  if not (record.exists() and "runs" in files.read_json(record)):
    for path in (record, root / "study.md", root / "study.png"):
      if path.exists():
        raise UserError(f"The sweep would overwrite {path}. Move it, or choose a new folder.")


@contextlib.contextmanager
def _turn(root: Path, name: str) -> Iterator[bool]:
  """Says whether this process may do the named work, which no other then does."""
  with contextlib.ExitStack() as stack:
    try:
      stack.enter_context(locked(root / ".turns" / name))
      mine = True
    except lease.InUse:
      mine = False
    yield mine


def _run(trial: _Trial, trials: Sequence[_Trial]) -> None:
  if hosts.is_first():
    place = f"{trials.index(trial) + 1} of {len(trials)}"
    print(f"Trial {place}: {trial.arm}, seed {trial.seed}", file=sys.stderr)
  record: dict[str, Any] = {"digest": trial.digest()}
  try:
    with contextlib.redirect_stdout(sys.stderr):  # The study's own table goes to stdout.
      if trial.trains:
        record["model"] = trial.stamps("model.")
        _reopen(trial, record["model"])
        _share_warm_start(trial, trials)
        train(trial.work, trial.folder, **trial.seams)
      else:
        sharing.first(lambda: trial.folder.mkdir(parents=True, exist_ok=True))
        record["figures"] = _numbers(trial, trial.work(trial.folder, trial.seed))
  except UserError as error:
    raise UserError(f"In the arm {trial.arm!r}, with seed {trial.seed}: {error}") from error
  files.write_json(trial.folder / _DONE, record)


def _reopen(trial: _Trial, model: list[list[float]]) -> None:
  """Marks a finished trial as unfinished. `train` would not notice that its base had changed."""
  if earlier := trial.record():
    if earlier.get("model") != model:
      raise UserError(
        f"The files of model.name have changed since {trial.folder} was trained. Choose a new "
        f"folder, or delete its {_DONE} if the weights are the same."
      )
    files.write_json(trial.folder / _DONE, {"model": model})


def _share_warm_start(trial: _Trial, trials: Sequence[_Trial]) -> None:
  if trial.work.recipe != "rlvr":
    return  # Any key might shape another recipe's warm start.
  own = describe_warm_start(trial.work)
  for other in trials:
    if other.trains and describe_warm_start(other.work) == own and other.is_done():
      copy_warm_start(other.folder, trial.folder)
      return


def _numbers(trial: _Trial, figures: Any) -> Figures:
  """Returns plain floats, and None for what is not finite."""
  try:
    if not any(isinstance(value, str) for value in figures.values()):
      found = {str(name): math.nan if x is None else float(x) for name, x in figures.items()}
      return {name: x if math.isfinite(x) else None for name, x in found.items()}
  except (AttributeError, TypeError, ValueError):
    pass
  raise UserError(f"The figures of {trial.arm!r} must be a dict of numbers, not {figures!r:.200}.")
