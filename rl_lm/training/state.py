"""What a checkpoint holds of a run, and how a run is started or restored from it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rl_lm.checkpoints.store import Checkpoint
from rl_lm.errors import RunError, UserError
from rl_lm.model import lora
from rl_lm.rollout.seams import Stateful
from rl_lm.training.learner import Learner
from rl_lm.training.run import Run
from rl_lm.training.updates import abstract_heads, all_finite
from rl_lm.types import Heads, PyTree, needs_reference

_SEAM_FILE = "seam_{}.json"


class State:
  """The models, the optimizer, the objective's coefficients and the stateful seams."""

  def __init__(self, learner: Learner, seams: Sequence[object]) -> None:
    self._learner, self.run = learner, learner.run
    self._stateful = [seam for seam in seams if isinstance(seam, Stateful)]
    self._needs_reference = needs_reference(learner.objective, *seams)
    self._optimizers = {name: update.abstract_state for name, update in learner.updates.items()}
    self._snapshots: dict[int, Callable[[], Any]] = {}

  @property
  def step(self) -> int:
    """How many steps have been finished."""
    return self.run.step

  def start(self) -> None:
    """Sets up step 0 from the run's policy."""
    learner, run = self._learner, self.run
    run.step, run.coefficients = 0, dict(learner.objective.coefficients)
    run.params.pop("reference", None)
    learner.start()
    if self._needs_reference:
      run.params["reference"] = copy_of(run.params["policy"])

  def restore(self, checkpoint: Checkpoint) -> None:
    """Goes back to a checkpoint."""
    run, record = self.run, checkpoint.record
    if len(record["seams"]) != len(self._stateful):
      raise UserError("Resume with the same sources, collectors and hooks as the saved run had.")
    run.optimizer_states.clear()  # Frees their memory before the saved ones arrive.
    load_models(run, checkpoint, self._learner.objective.heads)
    trees = checkpoint.load(saved) if (saved := _stored_states(self._optimizers)) else {}
    for name, state in self._optimizers.items():
      run.optimizer_states[name] = trees.get(f"{name}.optimizer", state)
    run.step, run.coefficients = record["step"], dict(record["coefficients"])
    for place, (seam, saved) in enumerate(zip(self._stateful, record["seams"], strict=True)):
      if place in record.get("attached_seams", ()):
        saved = json.loads(checkpoint.attachment(_SEAM_FILE.format(place)))
      seam.set_state(saved)

  def record(self) -> dict[str, Any]:
    """Returns a copy of everything but the arrays and `attachments`."""
    seams = dict(enumerate(self._stateful))
    self._snapshots = {
      place: seam.snapshot_state()
      for place, seam in seams.items()
      if hasattr(seam, "snapshot_state")
    }
    return {
      "step": self.run.step,
      "models": list(self.run.params),
      "coefficients": {name: float(value) for name, value in self.run.coefficients.items()},
      "seams": [
        None if place in self._snapshots else json.loads(_as_json(seam, seam.get_state()))
        for place, seam in seams.items()
      ],
      **({"attached_seams": list(self._snapshots)} if self._snapshots else {}),
    }

  def attachments(self) -> dict[str, bytes]:
    """Returns a file for each seam that takes snapshots, with its state at the last `record`."""
    return {
      _SEAM_FILE.format(place): _as_json(self._stateful[place], snapshot()).encode()
      for place, snapshot in self._snapshots.items()
    }

  def trees(self) -> dict[str, PyTree]:
    """Returns the arrays by name, unless saving them would push out a good checkpoint."""
    run = self.run
    if not all_finite([run.params[name] for name in self._optimizers]):
      raise RunError(
        f"The weights are not finite at step {run.step}, so they were not saved. The gradients "
        "were finite: check the optimizer, its learning rate and any hook that changes weights."
      )
    return _stored(run.params) | _stored_states(run.optimizer_states)


def copy_of(params: PyTree) -> PyTree:
  """Returns a model that no update of `params` changes. Frozen weights stay shared."""
  trained, frozen = lora.split(params)
  return lora.join(jax.tree.map(jnp.copy, trained), frozen)


def load_models(run: Run, checkpoint: Checkpoint, heads: Heads | None) -> None:
  """Replaces the run's models by the checkpoint's. Its heads are read only if `heads` is given."""
  names = [name for name in checkpoint.record["models"] if name != "heads"]
  abstract = dict.fromkeys(names, run.abstract_params)
  if heads:
    abstract["heads"] = abstract_heads(heads, run.decoder, run.mesh)
  run.params.clear()
  trees = checkpoint.load(_stored(abstract))
  _, frozen = lora.split(trees["policy.params"])
  for name in abstract:
    run.params[name] = lora.join(trees[f"{name}.params"], frozen if name in names else {})


def _stored_states(states: Mapping[str, PyTree]) -> dict[str, PyTree]:
  """Orbax refuses a tree with no leaves."""
  return {f"{name}.optimizer": state for name, state in states.items() if jax.tree.leaves(state)}


def _stored(models: Mapping[str, PyTree]) -> dict[str, PyTree]:
  """Under LoRA the models share their frozen weights, which are saved once, with the policy."""
  return {
    f"{name}.params": params if name == "policy" else lora.split(params)[0]
    for name, params in models.items()
  }


def _as_json(seam: Stateful, state: Any) -> str:
  try:
    _check_keys(state)
    return json.dumps(state, default=_plain)
  except (TypeError, ValueError) as error:
    raise UserError(f"{type(seam).__name__}.get_state must return JSON values: {error}") from None


def _plain(value: Any) -> Any:
  """An array would come back as a list, but NumPy's scalars lose nothing."""
  if isinstance(value, np.generic):
    return value.item()
  raise TypeError(f"it has a {type(value).__name__}")


def _check_keys(value: Any) -> None:
  if isinstance(value, dict):
    if odd := [key for key in value if not isinstance(key, str)]:
      raise TypeError(f"the key {odd[0]!r} would come back as a string")
    value = list(value.values())
  for item in value if isinstance(value, list | tuple) else ():
    _check_keys(item)
