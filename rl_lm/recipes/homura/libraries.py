"""Imports the libraries of the `homura` extra when they are first needed."""

import importlib
from typing import Any

from rl_lm.errors import UserError


def library(name: str) -> Any:
  """Returns the module, or says what to install."""
  try:
    return importlib.import_module(name)
  except ImportError as error:
    raise UserError(f"Homura needs {name} ({error}). Run: pip install 'rl_lm[homura]'") from None
