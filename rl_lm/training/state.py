"""What a checkpoint holds of a run, and how a run is started or restored from it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from rl_lm.checkpoints.store import Checkpoint
from rl_lm.errors import RunError, UserError
from rl_lm.model import lora
from rl_lm.rollout.seams import Stateful
from rl_lm.training.learner import Learner, all_finite
from rl_lm.types import PyTree

_OPTIMIZER = "policy.optimizer"


class State:
  """The models, the optimizer, the objective's coefficients and the stateful seams."""

  def __init__(self, learner: Learner, seams: Sequence[object]) -> None:
    self._learner, self.run = learner, learner.run
    self._stateful = [seam for seam in seams if isinstance(seam, Stateful)]
    self._has_optimizer = bool(jax.tree.leaves(learner.abstract_state))  # Orbax refuses no leaves.

  def start(self) -> None:
    """Sets up step 0 from the run's policy."""
    learner, run = self._learner, self.run
    run.step, run.coefficients = 0, dict(learner.objective.coefficients)
    run.optimizer_states.clear()
    trained, frozen = lora.split(run.params["policy"])
    run.optimizer_states["policy"] = learner.init_state(trained)
    if learner.objective.needs_reference:
      run.params["reference"] = lora.join(jax.tree.map(jnp.copy, trained), frozen)

  def restore(self, checkpoint: Checkpoint) -> None:
    """Goes back to a checkpoint."""
    run, record, state = self.run, checkpoint.record, self._learner.abstract_state
    if len(record["seams"]) != len(self._stateful):
      raise UserError("Resume with the same sources, collectors and hooks as the saved run had.")
    run.params.clear()  # Frees their memory before the saved ones arrive.
    run.optimizer_states.clear()
    abstract = _stored(dict.fromkeys(record["models"], run.abstract_params))
    trees = checkpoint.load(abstract | ({_OPTIMIZER: state} if self._has_optimizer else {}))
    _, frozen = lora.split(trees["policy.params"])
    run.params |= {name: lora.join(trees[f"{name}.params"], frozen) for name in record["models"]}
    run.optimizer_states["policy"] = trees.get(_OPTIMIZER, state)
    run.step, run.coefficients = record["step"], dict(record["coefficients"])
    for seam, saved in zip(self._stateful, record["seams"], strict=True):
      seam.set_state(saved)

  def record(self) -> dict[str, Any]:
    """Returns a copy of everything but the arrays."""
    return {
      "step": self.run.step,
      "models": list(self.run.params),
      "coefficients": {name: float(value) for name, value in self.run.coefficients.items()},
      "seams": [_state_of(seam) for seam in self._stateful],
    }

  def trees(self) -> dict[str, PyTree]:
    """Returns the arrays by name, unless saving them would push out a good checkpoint."""
    run = self.run
    if not all_finite(run.params["policy"]):
      raise RunError(
        f"The weights are not finite at step {run.step}, so they were not saved. The gradients "
        "were finite: check the optimizer, its learning rate and any hook that changes weights."
      )
    trees = _stored(run.params)
    return trees | ({_OPTIMIZER: run.optimizer_states["policy"]} if self._has_optimizer else {})


def _stored(models: Mapping[str, PyTree]) -> dict[str, PyTree]:
  """Under LoRA the models share their frozen weights, which are saved once, with the policy."""
  return {
    f"{name}.params": params if name == "policy" else lora.split(params)[0]
    for name, params in models.items()
  }


def _state_of(seam: Stateful) -> Any:
  state = seam.get_state()
  try:
    _check_keys(state)
    return json.loads(json.dumps(state))
  except (TypeError, ValueError) as error:
    raise UserError(f"{type(seam).__name__}.get_state must return JSON values: {error}") from None


def _check_keys(value: Any) -> None:
  if isinstance(value, dict):
    if odd := [key for key in value if not isinstance(key, str)]:
      raise TypeError(f"the key {odd[0]!r} would come back as a string")
    value = list(value.values())
  for item in value if isinstance(value, list | tuple) else ():
    _check_keys(item)
