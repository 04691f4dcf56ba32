"""Every config key with its default, and the finding and checking of configs."""

import copy
import difflib
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, config_dict

from rl_lm.errors import UserError, suggest
from rl_lm.judge_options import check_no_secrets
from rl_lm.user_code import resolve

# The keys that name seams.
SEAM_KEYS = (
  *("recipe", "reward.name", "advantage.name", "rl.annotators", "rl.hooks", "eval.collector"),
  *(f"rollout.{key}" for key in ("source", "environment", "collector", "generator")),
  *(f"objective.{key}" for key in ("name", "ratio", "surrogate", "correction", "critic")),
  *("best_of_n.scorer", "data.row_function", "eval.figures", "model.new_tokens"),
)


def default_config() -> ConfigDict:
  """Returns plain GRPO, with no model or data. docs/configuration.md describes each key."""
  return ConfigDict(
    {
      "seed": 0,
      "recipe": "rlvr",
      "model": {
        "name": "",
        "dtype": "float32",
        "remat": False,
        "new_tokens": "",
        "scratch": {"layers": 2, "width": 64, "heads": 4},
        "lora": {"rank": 0, "alpha": 16.0, "targets": ()},
      },
      "data": {
        "train": "",
        "eval": "",
        "validation": "",
        "columns": "",
        "prompt_field": "",
        "answer_field": "",
        "image_field": "",
        "video_field": "",
        "audio_field": "",
        "row_function": "",
        "filter": "",
        "chat": True,
        "system_prompt": "",
        "instruction": "",
        "task": {"levels": (), "train_examples": 20_000, "eval_examples": 256},
      },
      "media": {
        "image_encoder": "",
        "audio_encoder": "",
        "tile_size": 0,
        "longest_edge": 0,
        "frames": 0,
        "cache": "",
      },
      "rollout": {
        "prompts_per_step": 8,
        "group_size": 8,
        "max_prompt_tokens": 512,
        "max_new_tokens": 256,
        "temperature": 1.0,
        "dtype": "",
        "stop_strings": (),
        "ignore_eos": False,
        "max_rows": 64,
        "max_staleness": 0,
        "source": "uniform",
        "environment": "",
        "max_turns": 0,
        "max_observation_tokens": 0,
        "reply_wait_tokens": 64,
        "collector": "",
        "generator": "",
      },
      "reward": {
        "name": "math",
        "error_penalty": 1.0,
        "answer_format": "free",
        "checker": "math",
        "timeout": 120.0,
        "patience": 3,
        "allow_none": False,
      },
      "advantage": {"name": "grpo"},
      "objective": {
        "name": "policy",
        "ratio": "token",
        "surrogate": "clip",
        "correction": "",
        "critic": "",
        "clip_low": 0.2,
        "clip_high": 0.2,
        "ratio_to": "old",
        "reduction": "token_mean",
        "kl_coefficient": 0.0,
        "kl_estimator": "weighted_k3",
        "entropy_coefficient": 0.0,
      },
      "trust_region": {
        "criterion": "",
        "max_threshold": config_dict.placeholder(float),
        "mean_threshold": config_dict.placeholder(float),
      },
      "optimizer": {**_optimizer("adamw", 1e-6), "measure_spectrum_every": 100},
      "rl": {
        "steps": 100,
        "minibatches": 1,
        "epochs": 1,
        "microbatch_tokens": 1024,
        "annotators": (),
        "hooks": (),
      },
      "supervised": {
        "steps": 0,
        "batch_size": 8,
        "data": "",
        "target_field": "",
        "abstain_rates": (),
        "optimizer": _optimizer("adamw", 1e-5),
      },
      "eval": {
        "every": 0,
        "max_examples": 0,
        "samples": 1,
        "pass_at": (),
        "temperature": config_dict.placeholder(float),
        "top_k": 0,
        "top_p": 1.0,
        "level_field": "level",
        "correct_at": 1.0,
        "ban_abstention": False,
        "state_penalty": False,
        "collector": "",
        "figures": (),
      },
      "log": {"groups": 2, "profile_step": 0, "wandb_project": ""},
      "checkpoint": {"every": 50, "keep": 2},
      "export": {"dtype": "float32"},
      "mesh": {
        "data": -1,
        "fsdp": 1,
        "tensor": 1,
        "sampler": {"devices": 0, "fsdp": 1, "tensor": 1},
        "topology": "",
      },
    }
  )


def _optimizer(name: str, learning_rate: float) -> dict[str, Any]:
  return {
    "name": name,
    "learning_rate": learning_rate,
    "warmup_steps": 0,
    "decay": "constant",
    "final_fraction": 0.0,
    "b1": 0.9,
    "b2": 0.999,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
  }


def shipped_configs() -> dict[str, Path]:
  """Returns the named configs: inside the package once installed, beside it in a checkout."""
  package = Path(__file__).parent
  folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
  return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def load_config(name: str | Path) -> ConfigDict:
  """Loads a named config, a Python file with `get_config`, or a workdir's `config.json`.

  `NAME:VARIANT` passes VARIANT to `get_config`. The result is locked against misspelt keys.
  """
  where, _, variant = str(name).rpartition(":")
  if not where or not variant.isidentifier():  # A path may hold a colon too.
    where, variant = str(name), ""
  path = shipped_configs().get(where, Path(where).expanduser())
  if not path.is_file() or path.suffix not in (".py", ".json"):
    raise UserError(
      f"The config {where!r} is neither a name nor a .py or .json file. "
      f"{suggest(where, shipped_configs())}"
    )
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
  if key in ("rollout.top_k", "rollout.top_p"):
    hint = (
      "Training samples from the whole distribution, because cutting it biases the gradient. "
      f"To cut it in evaluation, set {key.replace('rollout', 'eval')}."
    )
  return UserError(f"The config has no key {key}. {hint}")


def _is_users_own(key: str, defaults: ConfigDict) -> bool:
  """Whether the key is in a new section, and that is not a misspelling of one of ours."""
  section, dot, name = key.partition(".")
  near = difflib.get_close_matches(section, list(defaults), cutoff=0.75)
  ours = dict(flatten(defaults))
  return bool(dot) and section not in defaults and not any(f"{n}.{name}" in ours for n in near)


# What a value must be, and the keys or key endings that this holds for.
_RULES: list[tuple[str, Callable[[Any], bool], str]] = [
  (
    "at least 1",
    lambda x: x >= 1,
    "layers width heads train_examples eval_examples prompts_per_step group_size max_rows "
    "max_prompt_tokens max_new_tokens minibatches epochs microbatch_tokens batch_size samples keep",
  ),
  (
    "a finite number, 0 or more",
    lambda x: x is None or 0 <= x < math.inf,
    "steps every warmup_steps learning_rate weight_decay max_grad_norm error_penalty top_k "
    "kl_coefficient max_examples eval.temperature groups profile_step measure_spectrum_every "
    "timeout patience max_staleness rank devices max_turns max_observation_tokens "
    "reply_wait_tokens tile_size longest_edge frames",
  ),
  ("from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32, "seed"),
  ("a finite number", math.isfinite, "correct_at entropy_coefficient"),
  ("above 0 in training", lambda x: 0 < x < math.inf, "rollout.temperature"),
  ("above 0 and at most 1", lambda x: 0 < x <= 1, "top_p"),
  ("at least 0 and below 1", lambda x: 0 <= x < 1, "b1 b2"),
  ("from 0 to 1", lambda x: 0 <= x <= 1, "final_fraction"),
  ("a tuple of rates from 0 to 1", lambda xs: all(0 <= x <= 1 for x in xs), "abstain_rates"),
  (
    "a tuple of whole numbers from 1",
    lambda xs: all(isinstance(x, int) and x >= 1 for x in xs),
    "pass_at levels",
  ),
  (
    "a tuple of non-empty strings",
    lambda xs: all(isinstance(x, str) and x for x in xs),
    "stop_strings hooks annotators targets figures",
  ),
  ("float32 or bfloat16", lambda x: x in ("float32", "bfloat16"), "model.dtype export.dtype"),
  ("float32, bfloat16 or empty", lambda x: x in ("float32", "bfloat16", ""), "rollout.dtype"),
  ("a finite number above 0", lambda x: 0 < x < math.inf, "alpha"),
]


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
    for wanted, holds, keys in _RULES:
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
