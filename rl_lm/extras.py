"""Imports the libraries of `setup.py`'s extras when they are needed, or says what to install."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any

from rl_lm.errors import UserError


def library(name: str, extra: str) -> Any:
  """Returns the module `name`, which that extra installs."""
  try:
    return importlib.import_module(name)
  except ImportError as error:
    raise missing(extra, f"Cannot import {name} ({error}).") from None


def package_folder(name: str) -> Path | None:
  """Returns where that package is installed, if it is, without importing it.

  Python would also find a config, a workdir or a folder of logs of the same name.
  """
  found = importlib.util.find_spec(name)
  if found and found.origin and found.submodule_search_locations:
    return Path(found.origin).parent
  return None


def missing(extra: str, problem: str) -> UserError:
  """Returns the error to raise. Both commands name a source: on PyPI the name is not ours."""
  return UserError(
    f"{problem} Install the extra `{extra}`, from where you installed rl_lm:\n"
    f"  pip install '.[{extra}]'  # In its checkout. Keep -e if you used that.\n"
    f"  pip install 'rl_lm[{extra}] @ git+URL'"
  )
