"""Reinforcement learning on language models in JAX.

Nothing heavy is imported until it is used, so `rl_lm.optim`, `rl_lm.objectives` and
`rl_lm.merging` can serve another trainer.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_COMMANDS = ("train", "sweep", "merge", "diagnose", "frontier", "cascade")
_FUNCTIONS = {
  "load_config": "rl_lm.config",
  "ask": "rl_lm.commands.cascade",
  **{name: f"rl_lm.commands.{name}" for name in _COMMANDS},
}


def __getattr__(name: str) -> Any:
  if name in _FUNCTIONS:
    return getattr(importlib.import_module(_FUNCTIONS[name]), name)
  try:
    return importlib.import_module(f"{__name__}.{name}")
  except ModuleNotFoundError as error:
    if error.name != f"{__name__}.{name}":
      raise
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
