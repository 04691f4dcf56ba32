"""Runs rl_lm and its peers in turn on the same prompts, and prints a row for each trial.

  python -m benchmarks.speed --trl=PYTHON --tunix=PYTHON [--workloads fixed ragged long_prompt]

Run it from the checkout, on Linux, with nothing else running.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.speed.workload import WORKLOADS, Workload

# SmolLM2-135M's weights in its layers, and in its output head.
_BODY, _HEAD = 106_168_320, 28_311_552

_MATMUL_RATE = """
import timeit, jax
a, square = jax.numpy.ones((2048, 2048)), jax.jit(lambda a: a @ a)
print(2 * 2048**3 / min(timeit.repeat(lambda: square(a).block_until_ready(), number=1, repeat=20)))
"""


def needed_flops(work: Workload, response_tokens: float) -> float:
  """The weight products of a step that reads each prompt once: sampling 2, and training 6, each."""
  prompt_tokens = work.prompts_per_step * work.prompt_tokens
  return 8 * (_BODY * (prompt_tokens + response_tokens) + _HEAD * response_tokens)


def run_trial(
  python: str, trainer: str, work: Workload, settings: Mapping[str, Any], cache: str
) -> dict[str, Any]:
  """Runs a trainer in a new process, and returns what it measured."""
  order = {"workload": dataclasses.asdict(work), "settings": settings, "launched": time.time()}
  environment = {
    **os.environ,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
    "JAX_COMPILATION_CACHE_DIR": cache,
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
  }
  command = [python, "-m", f"benchmarks.speed.run_{trainer}", json.dumps(order)]
  done = subprocess.run(command, env=environment, capture_output=True, text=True)
  if done.returncode:
    sys.exit(f"{trainer} {settings} failed with status {done.returncode}:\n{done.stderr[-3000:]}")
  return json.loads(done.stdout.splitlines()[-1])


def trials(args: argparse.Namespace) -> Iterator[tuple[str, str, Mapping[str, Any], str]]:
  """Yields each trial's interpreter, trainer, settings and remark."""
  yield sys.executable, "rl_lm", {}, "empty cache"
  for settings in args.trl_settings if args.trl else ():
    yield args.trl, "trl", settings, ""
  for settings in args.tunix_settings if args.tunix else ():
    yield args.tunix, "tunix", settings, ""
  for settings in args.settings:
    yield sys.executable, "rl_lm", settings, "cache kept"


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
  parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["fixed"])
  parser.add_argument("--steps", type=int, default=3, help="the first is timed apart; at least 2")
  parser.add_argument("--trl", help="a Python that has TRL installed")
  as_json: dict[str, Any] = {"nargs": "*", "type": json.loads, "metavar": "JSON"}
  parser.add_argument("--trl_settings", default=[{"micro": 4}], help="a trial each", **as_json)
  parser.add_argument("--tunix", help="a Python that has google-tunix installed")
  parser.add_argument("--tunix_settings", default=[{"micro": 1}], help="a trial each", **as_json)
  parser.add_argument("--settings", default=[{}], help="rl_lm config keys, a trial each", **as_json)
  args = parser.parse_args()

  rate = float(subprocess.check_output([sys.executable, "-c", _MATMUL_RATE]))
  print(f"Large float32 products run at {rate / 1e9:.0f} GFLOP/s.\n")
  print("| Workload | Trainer | s/step | Tokens/s | Launch to step 1, s | Peak GB | Matmul share |")
  print("|---|---|---|---|---|---|---|")
  for name in args.workloads:
    work = dataclasses.replace(WORKLOADS[name], steps=max(args.steps, 2))
    with tempfile.TemporaryDirectory() as cache:
      for python, trainer, settings, remark in trials(args):
        result = run_trial(python, trainer, work, settings, cache)
        seconds, tokens = result["step_seconds"], result["tokens_per_step"]
        notes = [f"{key}={value}" for key, value in settings.items()] + [remark] * bool(remark)
        cells = [
          name,
          f"{trainer} {result['version']} ({', '.join(notes)})",
          f"{seconds:.1f}",
          f"{tokens / seconds:.1f}",
          f"{result['first_step_seconds']:.0f}",
          f"{result['peak_gb']:.2f}",
          f"{needed_flops(work, tokens) / seconds / rate:.0%}",
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
  main()
