"""Imports the libraries of `setup.py`'s extras when they are needed, or says what to install."""

import importlib
from typing import Any

from rl_lm.errors import UserError


def library(name: str, extra: str) -> Any:
  """Returns the module `name`, which that extra installs."""
  try:
    return importlib.import_module(name)
  except ImportError as error:
    raise missing(extra, f"Cannot import {name} ({error}).") from None


def missing(extra: str, problem: str) -> UserError:
  """Returns the error to raise. Both commands name a source: on PyPI the name is not ours."""
  return UserError(
    f"{problem} Install the extra `{extra}`, from where you installed rl_lm:\n"
    f"  pip install '.[{extra}]'  # In its checkout. Keep -e if you used that.\n"
    f"  pip install 'rl_lm[{extra}] @ git+URL'"
  )
