"""Finds the user's own function from `module:function` or `file.py:function`."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_lm.errors import UserError, suggest
from rl_lm.signals import Terminated


def load_file(path: Path) -> ModuleType:
  """Runs a Python file as a module. As for a script, it may import the files beside it."""
  path = path.resolve()
  name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
  if name not in sys.modules:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    if str(path.parent) not in sys.path:
      sys.path.append(str(path.parent))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
      spec.loader.exec_module(module)
    except BaseException:
      del sys.modules[name]
      raise
  return sys.modules[name]


def resolve(
  key: str, name: str, built_in: Mapping[str, Callable[..., Any]], others: Iterable[str] = ()
) -> Callable[..., Any]:
  """Returns the built-in or the user's function that `key` names. Hints also name `others`."""
  if name in built_in:
    return built_in[name]
  where, _, attribute = name.rpartition(":")
  if not where:
    known = [*built_in, *others]
    hint = f"{suggest(name, known)} " if known else ""
    raise UserError(
      f"{key}: {name!r} is unknown. {hint}Name your own as module:function or file.py:function."
    )
  try:
    is_file = where.endswith(".py")
    module = load_file(Path(where).expanduser()) if is_file else importlib.import_module(where)
  except Terminated:
    raise
  except (Exception, SystemExit) as error:  # A script may parse flags, or exit, as it is loaded.
    raise UserError(f"{key}: cannot load {where!r}: {type(error).__name__}: {error}") from error
  function = getattr(module, attribute, None)
  if not callable(function):
    functions = [n for n, value in vars(module).items() if callable(value)]
    raise UserError(
      f"{key}: {where} has no function {attribute!r}. {suggest(attribute, functions)}"
    )
  return function
