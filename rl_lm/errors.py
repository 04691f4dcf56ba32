"""The errors that the command line prints without a traceback."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


class UserError(ValueError):
  """A mistake in a config, file or flag. The command line prints it and exits with status 2."""


class RunError(RuntimeError):
  """A fault that is not in the input, such as a full disk. The exit status is 1."""


def suggest(name: str, known: Iterable[str]) -> str:
  """Returns a sentence that names the nearest of `known`, or all of them if none is near."""
  names = sorted(known)
  swapped = [known for known in names if sorted(known) == sorted(name)]
  nearest = swapped or difflib.get_close_matches(name, names, n=1)
  return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."


def choose(key: str, name: str, options: Mapping[str, T]) -> T:
  """Returns `options[name]`, or raises a `UserError` that names the config key."""
  if name not in options:
    raise UserError(f"{key}: {name!r} is unknown. {suggest(name, options)}")
  return options[name]
