"""Warns of keys that are set, and that the rest of the config leaves without effect.

They are not refused, since one arm of a sweep may need what another ignores.
"""

import inspect
from collections.abc import Iterator

import jax
from absl import logging
from ml_collections import ConfigDict

from rl_lm import optim
from rl_lm.commands.given import Seams
from rl_lm.config import changed_keys, options_of


def warn_of_idle_keys(config: ConfigDict, has_environment: bool) -> None:
  """Logs a line for each reason."""
  for keys, reason in _unread(config, has_environment):
    if idle := changed_keys(config, *keys.split()):
      logging.warning("Setting %s has no effect, as %s.", ", ".join(idle), reason)


def warn_of_idle_sections(config: ConfigDict, given: Seams) -> None:
  """A function that is passed in Python is called as it is, whatever section has its name."""
  for seam in jax.tree.leaves(tuple(given)):
    options = options_of(config, name := getattr(seam, "__name__", ""))
    if idle := [f"{name}.{key}" for key in options if key in inspect.signature(seam).parameters]:
      logging.warning(
        "Setting %s has no effect, as %s was passed in Python. Use functools.partial.",
        *(", ".join(idle), name),
      )


def _unread(config: ConfigDict, has_environment: bool) -> Iterator[tuple[str, str]]:
  data, rollout = config.data, config.rollout
  sources = filter(None, [data.train, data.eval, data.validation, config.supervised.data])
  if data.train and all(source.startswith("task:") and "," not in source for source in sources):
    yield "data.filter", "generated tasks are not filtered. They have data.task.levels"
  for key in ("optimizer", "supervised.optimizer"):
    if config[key].name not in optim.OPTIMIZERS:
      settings = (f"{key}.{name}" for name in ("b1", "b2", "weight_decay", "max_grad_norm"))
      yield " ".join(settings), "your own optimizer is given only the schedule"
    if config[key].decay == "constant":
      yield f"{key}.final_fraction", f"{key}.decay is constant"
  if not config.mesh.sampler.devices:
    yield "mesh.sampler.", "mesh.sampler.devices is 0"
  if not has_environment:
    yield "rollout.max_turns rollout.max_observation_tokens", "there is no rollout.environment"
  same_weights = config.rl.minibatches * config.rl.epochs == 1 and not rollout.max_staleness
  plain_ratio = config.objective.ratio in ("token", "gspo") and config.objective.ratio_to == "old"
  if same_weights and plain_ratio and config.objective.surrogate == "clip":
    yield "objective.clip_", "one update for each batch keeps the ratio at 1. Raise rl.minibatches"
