"""Reinforcement learning on language models.

  python -m rl_lm.main --config=NAME_OR_FILE --workdir=DIR [--mode=MODE] [--config.KEY=VALUE ...]

The same command again resumes the run. docs/configuration.md lists the keys.
"""

import atexit
import contextlib
import errno
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence

from absl import flags, logging

from rl_lm import signals
from rl_lm.command_line import parse
from rl_lm.errors import RunError, UserError

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main(argv: Sequence[str]) -> int:
  """Runs a command line, less the program's name, and returns the exit status."""
  logging.set_verbosity(logging.WARNING)
  try:
    with signals.handled():
      command = parse(argv, __doc__)
      if command.mode == "plan":
        from rl_lm.commands.plan import plan

        return plan(command.config, command.arguments.get("topology"))
      # This takes seconds to import, so --help and mistakes in flags come before it.
      with signals.deferred():  # An interrupted import of a compiled module can crash.
        from rl_lm import cluster
        from rl_lm.commands.modes import run_mode

      cluster.join(*command.hosts)
      with cluster.together():
        run_mode(
          command.mode, command.config, command.workdir, command.model_named, **command.arguments
        )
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
