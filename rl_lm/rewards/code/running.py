"""Starts `main.py` for one program, in the sandbox and within limits."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from rl_lm import sandbox
from rl_lm.data.coding import UnitTests, whole
from rl_lm.worker_process import WorkerError

_SCRIPT = Path(__file__).with_name("main.py")
# The limit counts processor time, so that load changes no grade. This catches one that sleeps.
_CLOCK_SECONDS_PER_SECOND = 10


def failures(program: Sequence[str], tests: UnitTests, seconds: int, megabytes: int) -> list[str]:
  """Returns why each test failed, or "" for one that passed."""
  command = [sys.executable, "-P", str(_SCRIPT), str(seconds), str(megabytes)]
  job = json.dumps({"program": program, **tests._asdict(), "stub": whole(tests.stub)}).encode()
  streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
  with sandbox.started(command, [_SCRIPT], proc=False, **streams) as process:
    try:
      out, errors = process.communicate(job, timeout=_CLOCK_SECONDS_PER_SECOND * seconds)
    except subprocess.TimeoutExpired as late:
      out, errors = late.stdout or b"", b"It did not start in time."
  started, *lines = out.split(b"\n")
  if started != b"started":
    raise WorkerError(f"The tests could not be started. {errors.decode(errors='replace')[-300:]}")
  found = [json.loads(line) for line in lines[:-1]]
  return found + ["It ran out of time."] * (len(tests.tests) - len(found))
