"""Confines a process that runs model-written text, with bubblewrap. See docs/sandbox.md."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rl_lm.errors import UserError
from rl_lm.worker_process import REPEATABLE

# A variable and no config key, so that someone else's workdir cannot set it.
OPT_OUT = "RL_LM_NO_SANDBOX"
_SCRATCH_BYTES = 256 << 20
_SYSTEM = ("/usr", "/bin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
# As process 1 the command cannot be killed from within, and whatever it started ends with it.
_APART = ("--unshare-all", "--new-session", "--as-pid-1", "--cap-drop", "ALL", "--clearenv")


def confined(
  command: Sequence[str], readable: Sequence[Path] = (), tied: bool = False, proc: bool = False
) -> list[str]:
  """Wraps a command line, so that it reads only the system, this Python and `readable`.

  It can write only to an empty /tmp, and has no network and none of the user's variables. If
  `tied`, it is killed when the wrapper is, and also when the thread that started it ends. With
  `proc` it has a /proc of its own processes, which Mono and .NET need.
  """
  packages = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
  # Not a whole prefix, which may be the user's home or project.
  prefixes = dict.fromkeys((sys.prefix, sys.base_prefix))
  python = [f"{p}/{part}" for p in prefixes for part in ("bin", "lib", "lib64", "pyvenv.cfg")]
  variables = {"PATH": "/usr/bin:/bin", "HOME": "/tmp", "PYTHONPATH": os.pathsep.join(packages)}
  words = ["bwrap", *_APART, *_scratch_limit(), "--tmpfs", "/tmp", "--chdir", "/tmp"]
  words += ["--die-with-parent"] * tied + ["--proc", "/proc", "--remount-ro", "/proc"] * proc
  for path in (*_SYSTEM, *python, *packages, *map(str, readable)):
    words += ["--ro-bind-try", *[os.path.abspath(path)] * 2]
  for name, value in (variables | REPEATABLE).items():
    words += ["--setenv", name, value]
  # Started as ../venv/bin/python, this Python's path leads through a folder that is not bound.
  command = [os.path.abspath(word) if word == sys.executable else word for word in command]
  return [*words, "--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/", "--", *command]


@contextlib.contextmanager
def started(
  command: Sequence[str], readable: Sequence[Path] = (), proc: bool = False, **streams: Any
) -> Iterator[subprocess.Popen[bytes]]:
  """Starts a command, confined if this machine can, and afterwards ends all that it started.

  With no sandbox it still has a scratch folder to work in, and none of the user's variables.
  """
  with (
    tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    subprocess.Popen(
      command if fault(proc) else confined(command, readable, tied=True, proc=proc),
      cwd=scratch,
      env={"PATH": os.environ.get("PATH", os.defpath), **REPEATABLE},
      start_new_session=True,
      **streams,
    ) as process,
  ):
    try:
      yield process
    finally:
      kill(process)


def kill(process: subprocess.Popen[bytes]) -> None:
  """Ends a process from `started`, and its children."""
  with contextlib.suppress(OSError):
    os.killpg(process.pid, signal.SIGKILL)


def cores() -> int:
  """Returns how many this process may use, where the system says."""
  return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def fault(proc: bool = False) -> str:
  """Returns why there is no sandbox on this machine, or nothing if there is one."""
  if not shutil.which("bwrap"):
    return "bubblewrap is not installed"
  command = confined([sys.executable, "-c", ""], proc=proc)
  trial = subprocess.run(command, capture_output=True, text=True)
  return f"bubblewrap fails here ({trial.stderr.strip()})" if trial.returncode else ""


def require(what: str) -> None:
  """Refuses to go on without a sandbox, unless the user has said to. `what` runs the text."""
  if fault() and os.environ.get(OPT_OUT) != "1":
    raise UserError(
      f"{what} runs model-written Python, and {fault()}. On Debian or Ubuntu, run "
      f"`apt-get install bubblewrap`. To run it with your own rights instead, set {OPT_OUT}=1."
    )


@functools.cache
def _scratch_limit() -> tuple[str, ...]:
  """Older versions of bubblewrap have no such option."""
  usage = subprocess.run(["bwrap", "--help"], capture_output=True, text=True).stdout
  return ("--size", str(_SCRATCH_BYTES)) if "--size" in usage else ()
