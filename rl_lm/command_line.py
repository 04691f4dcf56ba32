"""From the command line to a mode, a config and that mode's arguments. It imports nothing heavy."""

import ast
import csv
import dataclasses
import itertools
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from rl_lm.checkpoints import bucket
from rl_lm.config import (
  changed,
  check_config,
  flatten,
  load_config,
  named_seams,
  shipped_configs,
  unknown_key,
  with_options,
)
from rl_lm.errors import UserError, suggest
from rl_lm.trust import check_trust

_MODES = "train eval sample export report plan sweep merge diagnose frontier cascade"
# The flags that only some modes take: those modes, the flag's kind, and its meaning.
_MODE_FLAGS: dict[str, tuple[str, Callable[..., Any], str]] = {
  "prompt": ("sample cascade", flags.DEFINE_multi_string, "a prompt to answer"),
  "checkpoint": ("eval sample export", flags.DEFINE_string, "best, or STAGE/STEP, not the newest"),
  "topology": ("plan", flags.DEFINE_string, "a TPU slice, such as v5e:4x4"),
  "runs": ("report", flags.DEFINE_list, "the workdirs to compare"),
  "vary": ("sweep", flags.DEFINE_multi_string, "KEY=A,B,..., or config=NAME,NAME,..."),
  "seeds": ("sweep frontier", flags.DEFINE_list, "such as 0,1,2"),
  "base": ("merge diagnose", flags.DEFINE_string, "a hub id, a model's folder or a workdir"),
  "experts": ("merge diagnose", flags.DEFINE_list, "the models that were tuned from the base"),
  "method": ("merge cascade", flags.DEFINE_string, "such as iso or ties, and cascade or vote"),
  "option": ("merge diagnose", flags.DEFINE_multi_string, "NAME=VALUE, such as density=0.5"),
  "penalties": ("frontier", flags.DEFINE_list, "the error penalties, such as 0,1,5"),
  "models": ("cascade", flags.DEFINE_list, "the models to ask, the most cautious first"),
  "budget": ("cascade", flags.DEFINE_integer, "the most queries of one model for one prompt"),
}
_NEEDED = {"merge": "base experts", "diagnose": "base experts", "cascade": "models"}


@dataclasses.dataclass(frozen=True)
class Command:
  """A parsed command line.

  Attributes:
    arguments: The mode's own flags that are set, by the names that its function gives them.
    model_named: Whether a flag sets `model.name`.
    hosts: For `cluster.join`.
  """

  mode: str
  config: ConfigDict
  workdir: str | None
  arguments: dict[str, Any]
  model_named: bool
  hosts: tuple[str | None, int | None, int | None, bool]


def parse(argv: Sequence[str], usage: str) -> Command:
  """Parses in two rounds, since the config decides which --config.KEY flags there are."""
  values = _define_flags()
  rest = values(["rl_lm", *argv], known_only=True)
  if values.help:
    print(usage, values.get_help(include_special_flags=False).partition(":\n")[2], sep="\n")
    sys.exit(0)
  saved = _saved_config(values)
  config = _loaded(bucket.local_copy(saved or values.config or "quickstart"), rest)
  _check_names(rest, values, config)
  arguments = _mode_flags(values)
  config, overridden = _overridden(config, rest)
  if saved:
    check_trust(saved, values.mode, config, overridden)
  if values.mode == "cascade" and not (saved or values.config):
    raise UserError("None of --models is a workdir, so name the prompts' --config, such as grpo.")
  if values.mode == "sweep":
    if "config.seed" in overridden:
      raise UserError("A sweep sets `seed` for each run. Name the seeds with --seeds=0,1,2.")
    arguments["arms"] = _arms(arguments.pop("vary", ()), config, rest)
  hosts = values.coordinator_address, values.num_processes, values.process_id, values.distributed
  named = "config.model.name" in overridden
  return Command(values.mode, config, values.workdir, arguments, named, hosts)


def _define_flags() -> flags.FlagValues:
  values = flags.FlagValues()
  flags.DEFINE_string(
    "config",
    None,
    f"A Python file, or one of: {', '.join(shipped_configs())}. Training defaults to quickstart, "
    "and other modes to the workdir's own config.",
    flag_values=values,
  )
  flags.DEFINE_string(
    "workdir", None, "The run's folder, or gs://BUCKET/FOLDER.", flag_values=values
  )
  flags.DEFINE_enum("mode", "train", _MODES.split(), "What to do.", flag_values=values)
  for name, (modes, define, meaning) in _MODE_FLAGS.items():
    define(name, None, f"For --mode={_either(modes)}: {meaning}.", flag_values=values)
  flags.DEFINE_bool(
    "distributed",
    False,
    "Run on several hosts, which TPU or Slurm names unless --coordinator_address, --num_processes "
    "and --process_id do.",
    flag_values=values,
  )
  for name, define, meaning in (
    ("coordinator_address", flags.DEFINE_string, "HOST:PORT, where the first host listens."),
    ("num_processes", flags.DEFINE_integer, "How many hosts there are."),
    ("process_id", flags.DEFINE_integer, "This host's number, from 0."),
  ):
    variable = f"JAX_{name.upper()}"
    define(name, os.environ.get(variable) or None, f"{meaning} Or {variable}.", flag_values=values)
  flags.DEFINE_bool("help", False, "Show this text.", short_name="h", flag_values=values)
  return values


def _saved_config(values: flags.FlagValues) -> Path | None:
  """Returns the config of the run that the mode is about, unless --config names another."""
  folders = [bucket.as_path(name) for name in values.models or [values.workdir] if name]
  if values.config or values.mode not in ("eval", "sample", "export", "plan", "cascade"):
    return None
  if values.mode == "cascade":  # A frontier's runs differ only in their penalties and seeds.
    folders += [run for folder in folders for run in sorted(folder.glob("penalty_*/seed_*"))]
  runs = (folder for folder in folders if (folder / "checkpoints" / "run.json").exists())
  return next((folder / "config.json" for folder in runs), None)


def _loaded(name: str | Path, arguments: Sequence[str]) -> ConfigDict:
  """Loads a config, with a key for each option of a seam that the arguments set."""
  found = (re.fullmatch(r"--?config\.([^=]+)=(.*)", argument, re.DOTALL) for argument in arguments)
  config, changes = load_config(name), {m[1]: _literal(m[2]) for m in found if m}
  settings = dict(flatten(config))
  dropped = named_seams(settings) - named_seams(settings | changes)
  for key in changes:
    if (section := key.partition(".")[0]) in dropped:
      raise UserError(f"{key} would be ignored, as another flag switches {section} off.")
  return with_options(config, changes)


def _check_names(arguments: Sequence[str], values: flags.FlagValues, config: ConfigDict) -> None:
  keys = dict(flatten(config))
  for argument in arguments:
    if key := re.match(r"--?(?:no)?config\.([^=]*)", argument):
      if key[1] not in keys:
        raise unknown_key(key[1], config)
    elif flag := re.match(r"--([^=]+)", argument):
      known = [*(f"--{name}" for name in values), *(f"--config.{name}" for name in keys)]
      meant = [name for name in known if name.endswith(f".{flag[1]}")]
      hint = f"Did you mean {meant[0]!r}?" if meant else suggest(flag[0], known)
      raise UserError(f"There is no flag {flag[0]}. {hint}")


def _overridden(config: ConfigDict, rest: Sequence[str]) -> tuple[ConfigDict, flags.FlagValues]:
  overrides = flags.FlagValues()
  config_flags.DEFINE_config_dict("config", config, flag_values=overrides, sys_argv=rest)
  if stray := overrides(rest)[1:]:
    raise UserError(f"{stray[0]!r} is not a flag. Flags look like --config.rl.steps=10.")
  check_config(overrides.config)
  return overrides.config, overrides


def _mode_flags(values: flags.FlagValues) -> dict[str, Any]:
  mode = values.mode
  if not values.workdir and mode not in ("sample", "cascade", "plan"):
    raise UserError("No workdir is named. Pass --workdir=DIR; --help shows the other flags.")
  found: dict[str, Any] = {name: values[name].value for name in _MODE_FLAGS if values[name].present}
  for name in found:
    if mode not in (modes := _MODE_FLAGS[name][0]).split():
      raise UserError(f"--{name} is for --mode={_either(modes)}, but the mode is {mode}.")
  if mode == "cascade" and "prompt" in found and values.workdir:
    raise UserError("A cascade prints its answers to --prompt, and saves nothing. Drop --workdir.")
  for name in _NEEDED.get(mode, "").split():
    if not found.get(name):
      raise UserError(f"--mode={mode} needs --{name}: {_MODE_FLAGS[name][2]}.")
  for name, kind in (("seeds", int), ("penalties", float)):
    if name in found:
      try:
        found[name] = [kind(word) for word in found[name]]
      except ValueError:
        raise UserError(f"--{name} takes numbers such as 0,1,2, not {found[name]}.") from None
  if "prompt" in found:
    found["prompts"] = found.pop("prompt")
  for name, text in _pairs("option", found.pop("option", ())).items():
    if name in (*values, "dtype"):
      raise UserError(f"{name} is not an --option. --help shows the flags.")
    found[name] = _literal(text)
  return found


def _arms(varied: Sequence[str], config: ConfigDict, rest: Sequence[str]) -> dict[str, ConfigDict]:
  """Returns an arm for each combination of the values, named after them."""
  texts = _pairs("vary", varied)
  if "seed" in texts:
    raise UserError("Name the seeds with --seeds=0,1,2, and not with --vary.")
  keys = {**dict(flatten(config)), "config": ""}
  grid = {key: _choices(key, text, isinstance(keys.get(key), str)) for key, text in texts.items()}
  arms = {}
  for combination in itertools.product(*grid.values()):
    changes = dict(zip(grid, combination, strict=True))
    name = "+".join(f"{key}={value}" for key, value in changes.items()) or "run"
    if name in arms:
      raise UserError(f"--vary names {name} twice. Give each value once.")
    named = changes.pop("config", None)
    arms[name] = changed(
      config if named is None else _overridden(_loaded(named, rest), rest)[0], changes
    )
  return arms


def _choices(key: str, text: str, is_text: bool) -> list[Any]:
  """Splits at the commas that are outside quotes and brackets."""
  if is_text:
    return next(csv.reader([text])) or [""]
  if not isinstance(found := _literal(f"[{text}]"), list):
    found = [_literal(word) for word in text.split(",")]
  if not found:
    raise UserError(f"--vary gives {key} no values. Write --vary={key}=A,B.")
  return found


def _pairs(flag: str, texts: Sequence[str]) -> dict[str, str]:
  pairs: dict[str, str] = {}
  for text in texts:
    name, equals, value = text.partition("=")
    if not equals or name in pairs:
      raise UserError(f"--{flag}={text} must be {_MODE_FLAGS[flag][2]}, each name once.")
    pairs[name] = value
  return pairs


def _literal(text: str) -> Any:
  if text.strip() == "inf":
    return math.inf
  try:
    return ast.literal_eval({"true": "True", "false": "False"}.get(text.strip(), text.strip()))
  except (ValueError, SyntaxError, TypeError):
    return text


def _either(modes: str) -> str:
  *others, last = modes.split()
  return f"{', '.join(others)} or {last}" if others else last
