"""The recipe's four frozen models, each named by a judge's section of the config."""

import weakref
from typing import Any

from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.judge_options import JudgeOptions
from rl_lm.recipes.promed.scripted import SCRIPTED
from rl_lm.recipes.teachers import check_methods
from rl_lm.rewards.judges import make_judge

_local: weakref.WeakValueDictionary[JudgeOptions, Any] = weakref.WeakValueDictionary()


def frozen_model(config: ConfigDict, section: str, *methods: str) -> Any:
  """Returns a judge with these methods. Sections that name one local model share its weights."""
  options = named_in(config, section)
  checked = JudgeOptions.checked(section, options)
  if checked.factory or checked.url:
    judge = make_judge(section=section, **options)
  elif checked.model == "scripted":
    judge = SCRIPTED[section](config)
  elif (judge := _local.get(checked)) is None:  # type: ignore[assignment]
    judge = _local[checked] = make_judge(section=section, **options)
  check_methods(judge, section, *methods)
  return judge


def named_in(config: ConfigDict, section: str) -> dict[str, Any]:
  """Returns the section's options. If they name no model, it is the policy's starting one."""
  default = {} if names_a_model(config, section) else {"model": config.model.name}
  return options_of(config, section) | default


def names_a_model(config: ConfigDict, section: str) -> bool:
  """Whether the section is set."""
  return any(options_of(config, section).get(name) for name in ("model", "factory", "url"))


def identity(config: ConfigDict, section: str) -> list[str]:
  """Returns those of its options that decide what it answers."""
  given = JudgeOptions.checked(section, named_in(config, section))
  return [given.model, given.factory, given.dtype]
