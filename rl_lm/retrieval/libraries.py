"""Imports the libraries of the `retrieval` extra when they are first needed."""

import importlib
from typing import Any

from rl_lm.errors import UserError


def library(name: str) -> Any:
  """Returns the module, or says what to install."""
  try:
    return importlib.import_module(name)
  except ImportError as error:
    raise UserError(
      f"Retrieval needs {name} ({error}). Run: pip install 'rl_lm[retrieval]'"
    ) from None
