"""Reinforcement learning on language models.

  python -m rl_lm.main --config=NAME_OR_FILE --workdir=DIR [--mode=MODE] [--config.KEY=VALUE ...]

The same command again resumes the run. docs/configuration.md lists the keys.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags, logging
from ml_collections import ConfigDict, config_flags

from rl_lm.config import check_config, flatten, load_config, shipped_configs, unknown_key
from rl_lm.errors import UserError

_MODES = ("train", "eval", "sample", "export", "report")


def _parse(argv: Sequence[str]) -> tuple[flags.FlagValues, ConfigDict, bool]:
  """Parses in two rounds, since the config decides which --config.KEY flags there are.

  Also returns whether a flag names the model.
  """
  values = flags.FlagValues()
  flags.DEFINE_string(
    "config",
    None,
    f"A Python file, or one of: {', '.join(shipped_configs())}. Training defaults to quickstart, "
    "and other modes to the workdir's own config.",
    flag_values=values,
  )
  flags.DEFINE_string("workdir", None, "The run's folder.", flag_values=values)
  flags.DEFINE_enum("mode", "train", _MODES, "What to do.", flag_values=values)
  flags.DEFINE_multi_string("prompt", [], "A prompt for --mode=sample.", flag_values=values)
  flags.DEFINE_bool("help", False, "Show this text.", short_name="h", flag_values=values)
  rest = values(["rl_lm", *argv], known_only=True)
  if values.help:
    print(__doc__, values.get_help(include_special_flags=False).partition(":\n")[2], sep="\n")
    sys.exit(0)
  if not values.workdir and values.mode != "sample":
    raise UserError("No workdir is named. Pass --workdir=DIR; --help shows the other flags.")

  config = load_config(values.config or _default_config(values.mode, values.workdir))
  keys = dict(flatten(config))
  for argument in rest:
    if (key := re.match(r"--?(?:no)?config\.([^=]*)", argument)) and key[1] not in keys:
      raise unknown_key(key[1], config)
  overrides = flags.FlagValues()
  config_flags.DEFINE_config_dict("config", config, flag_values=overrides, sys_argv=rest)
  if stray := overrides(rest)[1:]:
    raise UserError(f"{stray[0]!r} is not a flag. Flags look like --config.rl.steps=10.")
  return values, overrides.config, "config.model.name" in overrides


def _default_config(mode: str, workdir: str | None) -> str | Path:
  saved = Path(workdir or "").expanduser() / "config.json"
  return saved if mode != "train" and workdir and saved.exists() else "quickstart"


def _run(values: flags.FlagValues, config: ConfigDict, model_named: bool) -> None:
  check_config(config)
  # These take seconds to import, so --help and mistakes in flags come before them.
  from rl_lm.checkpoints.workdir import Workdir
  from rl_lm.commands import inspect_model
  from rl_lm.commands.train import train
  from rl_lm.evaluation.report import write_report

  if not values.workdir:
    inspect_model.sample(config, inspect_model.trained_workdir(config, None, True), values.prompt)
    return
  workdir = Workdir(values.workdir)
  if values.mode == "train":
    train(config, workdir.path)
  elif values.mode == "report":
    print(write_report(workdir.path))
  else:
    trained = inspect_model.trained_workdir(config, workdir, model_named)
    if values.mode == "sample":
      inspect_model.sample(config, trained, values.prompt)
    elif values.mode == "eval":
      inspect_model.evaluate(config, workdir, trained)
    else:
      inspect_model.export(config, workdir, trained)


def main(argv: Sequence[str]) -> int:
  """Runs a command line, less the program's name, and returns the exit status."""
  logging.set_verbosity(logging.WARNING)
  try:
    _run(*_parse(argv))
  except (UserError, flags.Error) as error:
    print(f"error: {error}", file=sys.stderr)
    return 2
  except KeyboardInterrupt:
    print("\nStopped. The same command resumes from the last checkpoint.", file=sys.stderr)
    return 130
  return 0


if __name__ == "__main__":
  sys.exit(main(sys.argv[1:]))
