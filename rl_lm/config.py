"""Finds, changes and checks configs."""

import copy
import difflib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rl_lm.config_keys import RULES, SEAM_KEYS, default_config
from rl_lm.errors import UserError, suggest
from rl_lm.judge_options import check_no_secrets
from rl_lm.user_code import resolve


def shipped_configs() -> dict[str, Path]:
  """Returns the named configs: inside the package once installed, beside it in a checkout."""
  package = Path(__file__).parent
  folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
  return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def load_config(name: str | Path, changes: Mapping[str, Any] | None = None) -> ConfigDict:
  """Loads a named config, a Python file with `get_config`, or a workdir's `config.json`.

  `NAME:VARIANT` passes VARIANT to `get_config`. The result is locked against misspelt keys.
  `changes` has dotted keys with their values, as flags do, and may set the options of seams.
  """
  if changes:
    return changed(load_config(name), changes)
  where, _, variant = str(name).rpartition(":")
  if not where or not variant.isidentifier():  # A path may hold a colon too.
    where, variant = str(name), ""
  path = shipped_configs().get(where, Path(where).expanduser())
  if not path.is_file() or path.suffix not in (".py", ".json"):
    several = f"To compare several, use --mode=sweep --vary=config={name}."
    hint = several if "," in where else suggest(where, shipped_configs())
    raise UserError(f"The config {where!r} is neither a name nor a .py or .json file. {hint}")
  try:
    if path.suffix == ".json":
      return _from_json(json.loads(path.read_bytes()))
    config = resolve("--config", f"{path}:get_config", {})(*filter(None, [variant]))
    if not isinstance(config, ConfigDict):
      raise UserError(
        f"get_config in {path} returned {type(config).__name__}. Return a ConfigDict, starting "
        "from rl_lm.load_config('grpo')."
      )
    return config.lock()
  except UserError:
    raise
  except Exception as error:
    raise UserError(f"Cannot load the config {name}: {type(error).__name__}: {error}") from error


def _from_json(values: Mapping[str, Any]) -> ConfigDict:
  config = default_config()
  defaults = dict(flatten(config))
  for key, value in flatten(values):
    if key not in defaults and not _is_users_own(key, config):
      raise unknown_key(key, config)
    if isinstance(defaults.get(key), tuple) and not isinstance(value, list):
      raise UserError(f"{key} is {value!r}, but must be a list.")
  config.update(_tuples(values))
  return config.lock()


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
  """Yields each dotted key with its value."""
  for key, value in config.items():
    if isinstance(value, ConfigDict | Mapping):
      yield from flatten(value, f"{prefix}{key}.")
    else:
      yield f"{prefix}{key}", value


def changed(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
  """Returns a checked copy with new values for some dotted keys."""
  config = with_options(config, dict(flatten(changes)))
  keys = dict(flatten(config))
  for key, value in flatten(changes):
    if key not in keys:
      raise unknown_key(key, config)
    try:
      config.update_from_flattened_dict({key: _tuples(value)})
    except TypeError:
      example = "a number" if keys[key] is None else f"a value such as {keys[key]!r}"
      raise UserError(f"{key} is {value!r}, but must be {example}.") from None
  check_config(config)
  return config


def changed_keys(config: ConfigDict, *prefixes: str) -> list[str]:
  """Returns those of the core's keys that start so, and are not at their default."""
  defaults = flatten(default_config())
  return [key for key, value in defaults if key.startswith(prefixes) and config[key] != value]


def with_options(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
  """Returns a copy that also has those keys of `changes` which are options of a named seam.

  Such a key is `NAME.OPTION`. The seam itself checks it, once that is imported.
  """
  config, values = copy.deepcopy(config), dict(flatten(config))
  named = named_seams(values | dict(changes))
  with config.unlocked():
    for key, value in changes.items():
      section, _, option = key.partition(".")
      if key not in values and section in named and option.isidentifier():
        config.update({section: {option: _tuples(value)}})
  return config.lock()


def named_seams(settings: Mapping[str, Any]) -> set[str]:
  """Returns the sections in which the seams that these dotted keys name have their options."""
  texts = [str(settings.get(key)) for key in SEAM_KEYS]
  named = {word for text in texts for word in re.findall(r"\w+(?=['\"]?\s*(?:[,)\]]|$))", text)}
  return named - {*default_config(), "policy", "math", "binary", "ternary"}  # These have core keys.


def options_of(config: ConfigDict, name: str) -> dict[str, Any]:
  """Returns the section that holds the options of the seam `name`, which may have none."""
  section = config.get(name) if name not in default_config() else None
  return section.to_dict() if isinstance(section, ConfigDict) else {}


def unknown_key(key: str, config: ConfigDict) -> UserError:
  """Returns the error for a key that `config` lacks."""
  keys = dict(flatten(config))
  hint = suggest(key, keys)
  elsewhere = [known for known in keys if known.endswith(f".{key.rpartition('.')[2]}")]
  if inside := [known for known in keys if known.startswith(f"{key}.")]:
    hint = f"It is a section: set one of {', '.join(inside)}."
  elif len(elsewhere) == 1 or (elsewhere and "." not in key):
    hint = f"Did you mean {' or '.join(map(repr, elsewhere))}?"
  elif spelt_out := [known for known in keys if _initials(known) == key]:
    hint = f"Did you mean {spelt_out[0]!r}?"
  elif "." in key and _is_users_own(key, config):
    hint = (
      f"No key names a seam {key.partition('.')[0]!r}, so it has no section of options. Check that "
      "name, here and in the key that should switch it on."
    )
  if key in ("rollout.top_k", "rollout.top_p"):
    hint = (
      "Training samples from the whole distribution, because cutting it biases the gradient. "
      f"To cut it in evaluation, set {key.replace('rollout', 'eval')}."
    )
  return UserError(f"The config has no key {key}. {hint}")


def _initials(key: str) -> str:
  """Makes `optimizer.learning_rate` into `optimizer.lr`."""
  section, dot, name = key.rpartition(".")
  return section + dot + "".join(word[:1] for word in name.split("_"))


def _is_users_own(key: str, defaults: ConfigDict) -> bool:
  """Whether the key is in a new section, and that is not a misspelling of one of ours."""
  section, dot, name = key.partition(".")
  near = difflib.get_close_matches(section, list(defaults), cutoff=0.75)
  ours = dict(flatten(defaults))
  return bool(dot) and section not in defaults and not any(f"{n}.{name}" in ours for n in near)


def check_config(config: ConfigDict) -> None:
  """Refuses impossible values, naming the key. Sections of the user's own are left alone."""
  values, defaults = dict(flatten(config)), default_config()
  check_no_secrets(values)
  known = dict(flatten(defaults))
  for key, value in values.items():
    if key not in known and not _is_users_own(key, defaults):
      raise unknown_key(key, defaults)
    try:
      json.dumps(value)
    except (TypeError, ValueError):
      raise UserError(
        f"{key} is {value!r}, which config.json cannot hold. Use plain values."
      ) from None
  for key, default in known.items():
    if key not in values:
      raise UserError(f"The config lacks {key}. Start from rl_lm.config.default_config().")
    if default is not None and not _same_kind(values[key], default):
      raise UserError(f"{key} is {values[key]!r}, but must be a value such as {default!r}.")
    for wanted, holds, keys in RULES:
      if {key, key.rpartition(".")[2]} & set(keys.split()):
        try:
          fine = holds(values[key])
        except TypeError:
          fine = False
        if not fine:
          raise UserError(f"{key} is {values[key]!r}, but must be {wanted}.")
  if config.rl.minibatches > config.rollout.prompts_per_step:
    raise UserError(
      f"rl.minibatches ({config.rl.minibatches}) is above rollout.prompts_per_step "
      f"({config.rollout.prompts_per_step}), but a minibatch takes whole groups. Lower it."
    )
  if max(config.eval.pass_at, default=1) > config.eval.samples:
    raise UserError(
      f"eval.pass_at={config.eval.pass_at} needs eval.samples={max(config.eval.pass_at)} or more."
    )
  if config.supervised.data and not config.supervised.steps:
    raise UserError("supervised.data does nothing while supervised.steps is 0. Set it.")
  if config.eval.ban_abstention and config.reward.answer_format == "tags":
    raise UserError("eval.ban_abstention acts on the first token, so not with tags. Turn it off.")
  names = config.optimizer.name, config.supervised.optimizer.name
  if config.model.lora.rank and any(name.startswith("iso_") for name in names):
    raise UserError(
      "ISO keeps singular values, and a new adapter's are 0, so model.lora would learn nothing. "
      "Set optimizer.name to adamw or muon, or model.lora.rank to 0."
    )
  if config.eval.every and not config.data.validation:
    raise UserError(
      "eval.every needs data.validation: the test sets of data.eval are read only before and after."
    )


def _same_kind(value: Any, default: Any) -> bool:
  """A ConfigDict lets None stand for anything, and True for a number."""
  kinds = {float: (int, float), tuple: (tuple, list)}.get(type(default), type(default))
  return isinstance(value, kinds) and isinstance(value, bool) == isinstance(default, bool)


def _tuples(value: Any) -> Any:
  if isinstance(value, dict):
    return {key: _tuples(item) for key, item in value.items()}
  return tuple(value) if isinstance(value, list) else value


def shrink(config: ConfigDict, variant: str) -> ConfigDict:
  """Makes a config's `tiny` variant: the same code for a few steps, with no download."""
  if not variant:
    return config
  if variant != "tiny":
    raise UserError(f"The config has no variant {variant!r}. Did you mean 'tiny'?")
  config.model.name = "scratch"
  config.mesh.update(default_config().mesh)
  config.data.train = config.data.eval = "task:sum_of_three"
  config.data.task.update(levels=(1,), train_examples=2000, eval_examples=32)
  # From random weights every answer is wrong, and RL would have nothing to tell apart.
  config.supervised.update(
    steps=200, batch_size=24, abstain_rates=config.supervised.abstain_rates[:1]
  )
  config.supervised.optimizer.update(learning_rate=5e-3, warmup_steps=10)
  config.rollout.update(prompts_per_step=8, group_size=8, max_new_tokens=14)
  config.rl.update(steps=4, microbatch_tokens=256)
  return config
