"""Checks of a config section's options, in the same words for every method."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from rl_lm.errors import UserError, suggest

T = TypeVar("T")
_KINDS = {bool: (bool,), int: (int,), float: (int, float), str: (str,), tuple: (tuple, list)}


def check_options(section: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
  """Refuses an option that has no default, or is not of its default's kind."""
  for name, value in given.items():
    if name not in defaults:
      hint = suggest(name, defaults) if defaults else "It takes none."
      raise UserError(f"{section} has no option {name!r}. {hint}")
    if (kinds := _KINDS.get(type(defaults[name]))) and type(value) not in kinds:
      raise UserError(
        f"{section}.{name} is {value!r}, but must be a value such as {defaults[name]!r}."
      )


def from_options(cls: type[T], section: str, given: Mapping[str, Any]) -> T:
  """Returns a dataclass with the checked options in place of its defaults."""
  check_options(section, given, vars(cls()))
  return cls(**given)


def check_at_least(least: float, section: str, /, **values: float) -> None:
  """Refuses an option that is below `least`, or is not finite."""
  for name, value in values.items():
    if not least <= value < math.inf:
      finite = "" if math.isfinite(value) else "finite and "
      raise UserError(f"{section}.{name} is {value}, but must be {finite}at least {least}.")


def check_within(least: float, most: float, section: str, /, **values: float) -> None:
  """Refuses an option outside the range, which includes its ends."""
  for name, value in values.items():
    if not least <= value <= most:
      raise UserError(f"{section}.{name} is {value}, but must be from {least} to {most}.")
