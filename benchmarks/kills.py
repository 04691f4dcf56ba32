"""Kills training runs with SIGKILL, and checks that each ends as an unbroken run does.

  python -m benchmarks.kills [--kills=50] [--seed=0] [--jobs=2]

Each workdir is killed several times before it may finish. Some kills come at a random time, and the
others a random moment after a phase begins. To be cheap, the model is tiny, the compilation cache
is shared, and each command is forked from a process that has done the slow imports.
"""

import argparse
import collections
import functools
import json
import multiprocessing
import os
import random
import runpy
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

WARM_STEPS, RL_STEPS = 12, 12
_KILLS_PER_WORKDIR = 7
_SLOW_IMPORTS = [
  *("rl_lm.commands.modes", "rl_lm.checkpoints.arrays", "tensorboardX"),
  *("transformers.models.auto.tokenization_auto", "transformers.tokenization_utils_tokenizers"),
]
_PROCESSES = threading.Lock()  # multiprocessing loses exit codes if threads ask for them at once.


def varied(completions: Sequence[str], **kwargs: Any) -> list[float]:
  """A reward with spread even for a random model."""
  return [float(sum(ord(c) % 3 == 0 for c in text)) for text in completions]


def write_inputs(folder: Path) -> Path:
  """Writes data and a config with a warm start, ISO, a reference model and validation."""
  rows = [json.dumps({"question": f"{n}+{n}=", "answer": 2 * n}) + "\n" for n in range(9)]
  data = {"train": rows[:5], "eval": rows[5:7], "validation": rows[7:]}
  for name, lines in data.items():
    (folder / f"{name}.jsonl").write_text("".join(lines))
  config = {
    "model": {"name": "scratch", "scratch": {"layers": 1, "width": 8, "heads": 2}},
    "data": {name: str(folder / f"{name}.jsonl") for name in data},
    "supervised": {"steps": WARM_STEPS, "batch_size": 4},
    "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 8},
    "reward": {"name": "benchmarks.kills:varied"},
    "objective": {"kl_coefficient": 0.01},
    "optimizer": {"name": "iso_adamw", "learning_rate": 0.01},
    "rl": {"steps": RL_STEPS},
    "eval": {"every": 5, "samples": 4},
    "checkpoint": {"every": 4},
    "mesh": {"data": 1},
  }
  (folder / "config.json").write_text(json.dumps(config))
  return folder / "config.json"


def _lines(path: Path) -> int:
  return path.read_bytes().count(b"\n") if path.exists() else 0


def _saving(workdir: Path, stage: str) -> bool:
  folder = workdir / "checkpoints" / stage
  return folder.exists() and any(name.endswith(".partial") for name in os.listdir(folder))


# How to tell from its files that a run has reached a phase, in the order that they come.
AIMS: dict[str, Callable[[Path], bool]] = {
  "first files": lambda w: (w / "checkpoints").exists(),
  "warm start": lambda w: _lines(w / "supervised/metrics.jsonl") >= 2,
  "warm start's save": lambda w: _saving(w, "supervised"),
  "late warm start": lambda w: _lines(w / "supervised/metrics.jsonl") >= 9,
  "first evaluation": lambda w: (w / f"checkpoints/supervised/{WARM_STEPS}").exists(),
  "RL": lambda w: _lines(w / "metrics.jsonl") >= 2,
  "RL's save": lambda w: _saving(w, "rl"),
  "late RL": lambda w: _lines(w / "metrics.jsonl") >= 7,
  "RL's last save": lambda w: _lines(w / "metrics.jsonl") == RL_STEPS and _saving(w, "rl"),
  "export": lambda w: (w / f"checkpoints/rl/{RL_STEPS}").exists(),
  "last evaluation": lambda w: (w / "hf").exists(),
}


def _command_line(flags: list[str], log: str) -> None:
  descriptor = os.open(log, os.O_WRONLY)
  os.dup2(descriptor, 1)
  os.dup2(descriptor, 2)
  tqdm.set_lock(threading.RLock())  # Its default is a semaphore, which each kill would leak.
  sys.argv[1:] = flags
  runpy.run_module("rl_lm.main", run_name="__main__")


def run(
  config: Path, workdir: Path, kill_when: Callable[[], bool] = bool, delay: float = 0.0
) -> bool:
  """Runs the command, killing it `delay` seconds after `kill_when`. Returns whether that came."""
  context = multiprocessing.get_context("forkserver")
  context.set_forkserver_preload(_SLOW_IMPORTS)
  with tempfile.NamedTemporaryFile() as log:
    flags = [f"--config={config}", f"--workdir={workdir}"]
    process = context.Process(target=_command_line, args=(flags, log.name))
    with _PROCESSES:
      process.start()
    try:
      while not kill_when() and not wait([process.sentinel], 0.01):
        pass
      wait([process.sentinel], delay)
    finally:
      with _PROCESSES:
        if process.is_alive():
          process.kill()
        process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
      raise RuntimeError(f"The run failed with {process.exitcode}:\n{log.read().decode()}")
  return process.exitcode != 0


def results(workdir: Path) -> dict[str, Any]:
  """Returns all that a kill must not change: every file but for timings and Orbax's own."""
  from rl_lm.training.events import read_events

  found: dict[str, Any] = {}
  for path in sorted(workdir.rglob("*")):
    name = path.relative_to(workdir).as_posix()
    if path.is_dir() or "/arrays/" in name or path.name in ("SHA256SUMS", "report.html"):
      continue
    if path.name == "metrics.jsonl":
      lines = map(json.loads, path.read_text().splitlines())
      found[name] = [{k: v for k, v in line.items() if "seconds" not in k} for line in lines]
    elif name.startswith("tensorboard/"):
      found.setdefault(f"tensorboard/{path.parent.name}", []).extend(
        (event.step, value.tag, value.simple_value)
        for event, _ in read_events(path)
        for value in event.summary.value
        if "seconds" not in value.tag
      )
    else:
      found[name] = path.read_bytes()
  return found


def differences(workdir: Path, unbroken: Path) -> list[str]:
  """Names the files that differ."""
  got, wanted = results(workdir), results(unbroken)
  return sorted(name for name in got | wanted if got.get(name) != wanted.get(name))


def _phase(workdir: Path, since: float) -> str:
  """Reads from the files where a kill landed, which need not be where it was aimed."""
  written = [p for p in workdir.rglob("*") if p.is_file() and p.stat().st_mtime >= since]
  if not any(path.name != ".lock" for path in written):
    return "start-up or restore"
  for phase in ("warm start's save", "RL's save", "last evaluation", "export"):
    if AIMS[phase](workdir):
      return phase
  if (workdir / "evaluations/test-0.json").exists():
    return "RL"
  if AIMS["first evaluation"](workdir):
    return "first evaluation"
  return "warm start" if (workdir / "supervised").exists() else "first files"


def _has_reached(aim: str, workdir: Path, since: float) -> bool:
  """What the last kill left of a save does not count as a new one."""
  try:
    stale = any(path.stat().st_mtime < since for path in workdir.glob("checkpoints/*/*.partial"))
  except FileNotFoundError:
    return False
  return not stale and AIMS[aim](workdir)


def _trial(config: Path, workdir: Path, kills: int, seconds: float, seed: int) -> list[str]:
  """Kills one workdir's run up to `kills` times, lets it finish, and returns where they landed."""
  draw = random.Random(f"{seed} {workdir.name}")
  phases: list[str] = []
  for aim in sorted(draw.sample(list(AIMS), kills), key=list(AIMS).index):
    since = time.time()
    if draw.random() < 0.25:
      killed = run(config, workdir, lambda: True, draw.uniform(0, seconds))
    else:
      reached = functools.partial(_has_reached, aim, workdir, since)
      killed = run(config, workdir, reached, draw.uniform(0, 0.03))
    if not killed:
      return phases
    phases.append(_phase(workdir, since))
  run(config, workdir)
  return phases


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--kills", type=int, default=50)
  parser.add_argument("--seed", type=int, default=0)
  parser.add_argument("--jobs", type=int, default=2, help="How many workdirs run at once.")
  options = parser.parse_args()
  landed, workdirs, unequal = collections.Counter[str](), 0, 0
  with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(options.jobs) as pool:
    folder = Path(name)
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder / "cache"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    run(config := write_inputs(folder), folder / "unbroken")
    started = time.time()
    run(config, folder / "timed")  # With the cache filled, this shows how long a run takes.
    seconds = time.time() - started
    while (left := options.kills - landed.total()) > 0:
      trials = {}
      for planned in range(0, left, _KILLS_PER_WORKDIR):
        workdir, workdirs = folder / f"killed-{workdirs}", workdirs + 1
        kills = min(left - planned, _KILLS_PER_WORKDIR)
        trials[workdir] = pool.submit(_trial, config, workdir, kills, seconds, options.seed)
      for workdir, trial in trials.items():
        landed.update(phases := trial.result())
        differing = differences(workdir, folder / "unbroken")
        unequal += bool(differing)
        print(f"Killed in {', '.join(phases)}: {differing or 'equal'}", flush=True)
  for phase, count in landed.most_common():
    print(f"{count:3d}  {phase}")
  print(f"{landed.total()} kills in {workdirs} workdirs, of which {unequal} ended differently.")
  sys.exit(unequal > 0)


if __name__ == "__main__":
  main()
