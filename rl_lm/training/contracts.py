"""Holds a user's seams to their contracts, so that a slip is named and never passes unseen."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from rl_lm.errors import UserError
from rl_lm.objectives.segments import tally
from rl_lm.types import Batch, Example, Objective, Tally, TokenStats

_LOSS = "Write a loss as `def loss(stats, batch, coefficients)`, returning (a scalar, metrics)."
_SOURCE = "A prompt source has the methods examples(count, run) and observe(groups)."


def check_loss(loss: Any) -> None:
  """Checks what can be known without a batch."""
  try:
    inspect.signature(loss).bind("stats", "batch", "coefficients")
  except TypeError as error:
    raise UserError(f"The objective cannot be called: {error}. {_LOSS}") from None


def loss_and_tallies(
  objective: Objective, stats: TokenStats, batch: Batch, coefficients: Mapping[str, jax.Array]
) -> tuple[jax.Array, dict[str, Tally]]:
  """Calls the loss, under `jit`. Its metrics may also be per-token arrays, or means over tokens."""
  if objective.needs_old:  # With one update on a batch, no pass has been made for it.
    old = {"old_logprob": jax.lax.stop_gradient(stats.logprob)}
    batch = batch._replace(columns=old | dict(batch.columns))
  try:
    result: Any = objective.loss(stats, batch, coefficients)
  except KeyError as error:
    raise UserError(
      f"The objective looked up {error}. batch.columns has {sorted(batch.columns)}, and "
      f"coefficients has {sorted(coefficients)}. With the attribute needs_reference, a loss gets "
      "reference_logprob. Its options are keyword arguments."
    ) from error
  if not (isinstance(result, Sequence) and len(result) == 2 and isinstance(result[1], Mapping)):
    raise UserError(f"The objective returned no pair with a dict of metrics. {_LOSS}")
  loss, metrics = result
  if jnp.shape(loss):
    raise UserError(
      f"The objective's loss has the shape {jnp.shape(loss)}. Return "
      "jnp.sum(batch.weight * losses), as those weights hold the reduction."
    )
  return loss, {name: _as_tally(name, value, batch) for name, value in metrics.items()}


def _as_tally(name: str, value: Any, batch: Batch) -> Tally:
  if isinstance(value, tuple):
    if len(value) == 2 and not any(map(jnp.shape, value)):
      return Tally(*value)
  elif jnp.shape(value) in ((), batch.mask.shape):
    return tally(jnp.broadcast_to(value, batch.mask.shape), batch.mask)
  raise UserError(
    f"The objective's metric {name!r} must have a value for each token, as batch.mask has, or be "
    "a scalar, or a Tally of a scalar sum and count."
  )


def check_source(source: Any) -> None:
  """Checks its methods."""
  for name in ("examples", "observe"):
    if not callable(getattr(source, name, None)):
      fault = "has an attribute in place of" if hasattr(source, name) else "lacks"
      raise UserError(f"{type(source).__name__} {fault} the method `{name}`. {_SOURCE}")


def checked_examples(found: Any) -> Sequence[Example]:
  """Returns what a prompt source gave, if those are examples."""
  examples = list(found) if isinstance(found, Iterable) else [found]
  if not all(isinstance(example, Example) for example in examples):
    raise UserError(
      f"The prompt source returned {found!r:.80}. Return a list of the examples that it was given, "
      "or of new rl_lm.types.Example."
    )
  return examples


def check_state_methods(seams: Iterable[object]) -> None:
  """A seam with only one of the two would lose its state at a resume."""
  for seam in seams:
    if hasattr(seam, "get_state") != hasattr(seam, "set_state"):
      raise UserError(
        f"{type(seam).__name__} has only one of get_state() and set_state(state). It needs both "
        "to be saved and restored."
      )
