"""Reinforcement learning on language models.

  python -m rl_lm.main --config=NAME_OR_FILE --workdir=DIR [--mode=MODE] [--config.KEY=VALUE ...]

The same command again resumes the run. docs/configuration.md lists the keys.
"""

import atexit
import contextlib
import errno
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Sequence

from absl import flags, logging
from ml_collections import ConfigDict, config_flags

from rl_lm import signals
from rl_lm.checkpoints import bucket
from rl_lm.config import check_config, flatten, load_config, shipped_configs, unknown_key
from rl_lm.errors import RunError, UserError, suggest

_MODES = ("train", "eval", "sample", "export", "report", "plan")
# The keys that can name code, among those that each mode reads.
_CODE_KEYS = {
  "eval": ("reward.name", "reward.checker", "rollout.environment"),
  "sample": ("rollout.environment",),
}
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _parse(argv: Sequence[str]) -> tuple[flags.FlagValues, ConfigDict, bool]:
  """Parses in two rounds, since the config decides which --config.KEY flags there are.

  Also returns whether a flag names the model.
  """
  values = _define_flags()
  rest = values(["rl_lm", *argv], known_only=True)
  if values.help:
    print(__doc__, values.get_help(include_special_flags=False).partition(":\n")[2], sep="\n")
    sys.exit(0)
  saved = bucket.as_path(values.workdir or "") / "config.json"
  is_run = values.workdir and (saved.parent / "checkpoints" / "run.json").exists()
  inherits = is_run and not values.config and values.mode != "train"
  config = load_config(bucket.local_copy(saved if inherits else values.config or "quickstart"))
  _check_names(rest, values, config)
  if not values.workdir and values.mode not in ("sample", "plan"):
    raise UserError("No workdir is named. Pass --workdir=DIR; --help shows the other flags.")
  if values.prompt and values.mode != "sample":
    raise UserError("--prompt is for --mode=sample. Add that, or name a file as data.train.")
  if values.topology and values.mode != "plan":
    raise UserError("--topology is for --mode=plan. Training uses the devices that it finds.")
  if values.checkpoint and values.mode in ("train", "report", "plan"):
    raise UserError("--checkpoint is for eval, sample and export. Training resumes the newest.")

  overrides = flags.FlagValues()
  config_flags.DEFINE_config_dict("config", config, flag_values=overrides, sys_argv=rest)
  if stray := overrides(rest)[1:]:
    raise UserError(f"{stray[0]!r} is not a flag. Flags look like --config.rl.steps=10.")
  config = overrides.config
  check_config(config)
  for key in _CODE_KEYS.get(values.mode, ()) if inherits else ():
    if ":" in config[key] and f"config.{key}" not in overrides:
      raise UserError(
        f"{saved} names code as {key}: {config[key]!r}. A workdir's code never runs unasked. If "
        f"you trust it, add --config={saved}, or set --config.{key} yourself."
      )
  return values, config, "config.model.name" in overrides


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
  flags.DEFINE_enum("mode", "train", _MODES, "What to do.", flag_values=values)
  flags.DEFINE_multi_string("prompt", [], "A prompt for --mode=sample.", flag_values=values)
  flags.DEFINE_string(
    "checkpoint",
    None,
    "For eval, sample and export: best, or STAGE/STEP. By default, the newest.",
    flag_values=values,
  )
  flags.DEFINE_string(
    "topology", None, "For --mode=plan: a TPU slice, such as v5e:4x4.", flag_values=values
  )
  flags.DEFINE_bool(
    "distributed",
    False,
    "Run on several hosts, which TPU or Slurm names unless the next three flags do.",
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


def main(argv: Sequence[str]) -> int:
  """Runs a command line, less the program's name, and returns the exit status."""
  logging.set_verbosity(logging.WARNING)
  try:
    with signals.handled():
      values, config, model_named = _parse(argv)
      if values.mode == "plan":
        from rl_lm.commands.plan import plan

        return plan(config, values.topology)
      # This takes seconds to import, so --help and mistakes in flags come before it.
      with signals.deferred():  # An interrupted import of a compiled module can crash.
        from rl_lm import cluster
        from rl_lm.commands.modes import run_mode

      cluster.join(
        values.coordinator_address, values.num_processes, values.process_id, values.distributed
      )
      with cluster.together():
        run_mode(values.mode, config, values.workdir, model_named, values.checkpoint, values.prompt)
  except (UserError, flags.Error) as error:
    return _end(2, f"error: {error}")
  except RunError as error:
    return _end(1, f"error: {error}")
  except OSError as error:
    if error.errno not in _DISK_FULL:
      raise
    return _end(1, f"error: {error}. Free some space, and run the same command again.")
  except (KeyboardInterrupt, signals.Terminated) as stop:
    return _end(getattr(stop, "code", 130), "Stopped. To go on, run the same command again.")
  return 0


def _end(status: int, message: str) -> int:
  with contextlib.suppress(OSError):  # The terminal may be gone, or the log's disk full.
    print(message, file=sys.stderr)
  return status


if __name__ == "__main__":
  signal.signal(signal.SIGINT, signal.SIG_DFL)  # So a second Ctrl-C ends even a stuck process.
  try:
    exit_status = main(sys.argv[1:])
  except Exception:
    traceback.print_exc()
    exit_status = 1
  signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A repeated one should not change the status.
  with contextlib.suppress(OSError):
    sys.stdout.flush()
  if exit_status and (joined := sys.modules.get("rl_lm.cluster")):  # Importing it takes a second.
    joined.leave(exit_status)
  # Python waits for threads as it exits, and a reward that hung may have left one for good.
  last_resort = threading.Timer(10, os._exit, [exit_status])
  last_resort.daemon = True
  last_resort.start()
  atexit.register(last_resort.cancel)  # Exit handlers come after that wait, and may be slow.
  sys.exit(exit_status)
