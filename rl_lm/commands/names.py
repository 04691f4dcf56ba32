"""Finds the seam that a config key names, and gives it its options.

A seam's options are its keyword arguments, and lie in the config's section of the same name.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands.catalog import BUILT_IN
from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.options import check_options
from rl_lm.programs import build_once
from rl_lm.rewards.weighted import OUTCOME_REWARDS
from rl_lm.user_code import resolve

_CONTEXT = ("config", "workdir", "reward_named")


def listed(text: str) -> list[str]:
  """Returns the names in a value that has commas between them."""
  return [name.strip() for name in text.split(",") if name.strip()]


def find(key: str, name: str) -> Callable[..., Any]:
  """Returns the built-in, or the user's function or class, that config key `key` names."""
  known = BUILT_IN.get(key, {})
  others = [*known, *(OUTCOME_REWARDS if key == "reward.name" else ())]
  return resolve(key, f"rl_lm.{known[name]}" if name in known else name, {}, others)


def maker(
  config: ConfigDict, key: str, name: str, workdir: Workdir | None = None, **offered: Any
) -> Any:
  """Returns what makes a seam from other things, as a wrapper does from a collector.

  If it has a keyword `config` or `workdir`, it is given the run's, and likewise what is `offered`.
  """
  found = find(key, name)
  wanted = parameters_of(found)
  context = {k: v for k, v in dict(offered, config=config, workdir=workdir).items() if k in wanted}
  return functools.partial(built, key, found, **_options(config, name, found), **context)


def seam(config: ConfigDict, key: str, name: str, workdir: Workdir | None = None) -> Any:
  """Returns the seam itself, or None for an empty name.

  A class, or a function that takes only keywords, is called once to make it.
  """
  if not name:
    return None
  found = find(key, name)
  options, parameters = _options(config, name, found), parameters_of(found)
  keywords = all(p.kind == p.KEYWORD_ONLY for p in parameters.values())
  if not inspect.isclass(found) and (not keywords or "completions" in parameters):
    return with_options(found, **options) if options else found
  if key.startswith("objective.") and name in BUILT_IN[key] and "config" not in parameters:
    return built(key, build_once, found, **options)  # Equal runs then share their programs.
  try:
    return maker(config, key, name, workdir)()
  except TypeError as error:
    raise UserError(
      f"{key}: {name} is created with its section's options alone, but: {error}"
    ) from error


def with_options(found: Callable[..., Any], /, *first: Any, **options: Any) -> Callable[..., Any]:
  """A bare partial would hide attributes such as `needs_reference` and `get_state`."""
  bound = functools.partial(found, *first, **options)
  vars(bound).update({name: getattr(found, name) for name in dir(found) if name[0] != "_"})
  return bound


def built(key: str, build: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
  """The pure packages know nothing of configs, so their complaints get the key here."""
  try:
    return build(*arguments, **options)
  except UserError:
    raise
  except ValueError as error:
    raise UserError(f"{key}: {error}") from error


def _options(config: ConfigDict, name: str, found: Callable[..., Any]) -> dict[str, Any]:
  """Returns the section's values, once they are known to be keywords of the right kinds."""
  section, parameters = name.rpartition(":")[2], parameters_of(found)
  options = options_of(config, section)
  known = {
    option: p.default
    for option, p in parameters.items()
    if option not in _CONTEXT and (p.kind == p.KEYWORD_ONLY or p.default != p.empty)
  }
  if inspect.isclass(found):  # A function's **kwargs are there for the columns, as in TRL.
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    known = dict.fromkeys(options if takes_any else options.keys() & parameters.keys()) | known
  # A seam may take one item, or a text with commas, in place of its default's tuple.
  check_options(section, options, {k: None if type(x) is tuple else x for k, x in known.items()})
  return options


def parameters_of(found: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
  """Returns those of a function, or of a class's constructor."""
  try:
    return inspect.signature(found).parameters
  except ValueError:  # Some that are written in C have no signature.
    return {}
