"""Starts `main.py` for one program, in the sandbox and within limits."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rl_lm import sandbox
from rl_lm.data.coding import UnitTests, whole
from rl_lm.worker_process import REPEATABLE, WorkerError

_SCRIPT = Path(__file__).with_name("main.py")
# The limit counts processor time, so that load changes no grade. This catches one that sleeps.
_CLOCK_SECONDS_PER_SECOND = 10


def failures(program: Sequence[str], tests: UnitTests, seconds: int, megabytes: int) -> list[str]:
  """Returns why each test failed, or "" for one that passed."""
  command = [sys.executable, "-P", str(_SCRIPT), str(seconds), str(megabytes)]
  job = json.dumps({"program": program, **tests._asdict(), "stub": whole(tests.stub)}).encode()
  with (
    tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    subprocess.Popen(
      command if sandbox.fault() else sandbox.confined(command, [_SCRIPT], tied=True),
      stdin=subprocess.PIPE,
      stdout=subprocess.PIPE,
      stderr=subprocess.PIPE,
      cwd=scratch,
      env={"PATH": os.environ.get("PATH", os.defpath), **REPEATABLE},
      start_new_session=True,
    ) as process,
  ):
    try:
      out, errors = process.communicate(job, timeout=_CLOCK_SECONDS_PER_SECOND * seconds)
    except subprocess.TimeoutExpired as late:
      out, errors = late.stdout or b"", b"It did not start in time."
    finally:
      with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
  started, *lines = out.split(b"\n")
  if started != b"started":
    raise WorkerError(f"The tests could not be started. {errors.decode(errors='replace')[-300:]}")
  found = [json.loads(line) for line in lines[:-1]]
  return found + ["It ran out of time."] * (len(tests.tests) - len(found))
