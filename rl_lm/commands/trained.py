"""Which weights the modes that do not train use: a workdir's checkpoint, or `model.name`."""

import dataclasses
from collections.abc import Mapping

from ml_collections import ConfigDict

from rl_lm.checkpoints.files import exists
from rl_lm.checkpoints.store import Checkpoint
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands import models, resolve
from rl_lm.errors import UserError
from rl_lm.training.run import Run
from rl_lm.training.state import load_models

_POLICY = "policy.params"


@dataclasses.dataclass(frozen=True)
class Trained:
  """A sound checkpoint, its workdir, and what that run was trained on."""

  workdir: Workdir
  checkpoint: Checkpoint
  inputs: Mapping[str, str]


def find_trained(
  config: ConfigDict, workdir: Workdir | None, named: bool, which: str | None = None
) -> Trained | None:
  """Returns the checkpoint to use, or None if `model.name` is the model.

  Args:
    config: The config in use.
    workdir: The one on the command line, if any.
    named: Whether the command line sets `model.name`. Naming another than the run's picks that.
    which: `best` or `STAGE/STEP`. By default, the newest.
  """
  if workdir and workdir.has_checkpoint:
    identity = workdir.read_identity()
    if not named or config.model.name == identity["config"]["model"]["name"]:
      return Trained(workdir, _checkpoint(workdir, which), identity["inputs"])
  elif config.model.name == models.SCRATCH or (workdir and exists(workdir.identity) and not named):
    raise UserError(
      f"{workdir.path if workdir else 'The command'} has no checkpoint. Pass the --workdir of a "
      "trained run, or --config.model.name=HUB_ID_OR_FOLDER."
    )
  if which:
    raise UserError("--checkpoint needs the --workdir of a trained run, and no other model.name.")
  return None


def load_policy(config: ConfigDict, trained: Trained | None, run: Run) -> str:
  """Loads the checkpoint, or else `model.name`. Returns which it was."""
  if not trained:
    run.params["policy"] = models.initial_params(config, run)
    return config.model.name
  if config.eval.collector:  # It may read the reference, or the objective's heads.
    has_heads = "heads" in trained.checkpoint.record["models"]
    load_models(run, trained.checkpoint, resolve.objective_of(config).heads if has_heads else None)
  else:
    run.params["policy"] = trained.checkpoint.load({_POLICY: run.abstract_params})[_POLICY]
  run.step = trained.checkpoint.record["step"]
  return trained.checkpoint.name


def _checkpoint(workdir: Workdir, which: str | None) -> Checkpoint:
  store = workdir.store
  saved = {checkpoint.name: checkpoint for checkpoint in store.of_the_model()}
  if which in (None, "best"):
    newest = store.newest(list(saved.values()), _POLICY)
    if which is None:
      return newest
    if (step := newest.record["best"]["step"]) is None:
      raise UserError(f"No checkpoint up to {newest.name} has a reward to be the best by.")
    which = f"{newest.path.parent.name}/{step}"
  if which not in saved:
    raise UserError(f"There is no checkpoint {which!r}. Choose from: best, {', '.join(saved)}.")
  return store.newest([saved[which]], _POLICY)
