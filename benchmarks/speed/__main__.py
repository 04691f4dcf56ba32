"""Runs rl_lm and its peers in turn on the same prompts, and prints a row for each trial.

  python -m benchmarks.speed --trl=PYTHON --tunix=PYTHON [--workloads fixed ragged long_prompt]

Run it from the checkout, on Linux, with nothing else running. A peer has a trial for each of
its settings, and the ratios are against the best figure that any peer's trial reached.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.speed.workload import WORKLOADS, Workload

# SmolLM2-135M's weights in its layers, and in its output head.
_BODY, _HEAD = 106_168_320, 28_311_552

_MATMUL_RATE = """
import timeit, jax
jax.config.update("jax_platforms", "cpu")
a, square = jax.numpy.ones((2048, 2048)), jax.jit(lambda a: a @ a)
print(2 * 2048**3 / min(timeit.repeat(lambda: square(a).block_until_ready(), number=1, repeat=20)))
"""
_PEER_SETTINGS = {
  "trl": [
    {"micro": 1, "checkpointing": True},
    {"micro": 2, "attention": "eager"},
    {"micro": 4},
    {"micro": 8, "cache": "static"},
  ],
  "tunix": [{"micro": 1}],
}
_COLUMNS = "Trainer|s/step|Tokens/s|Sampling, s|Launch to step 1, s|Peak GB|Matmul share"


class Result(NamedTuple):
  """What a trial measured. All but the launch and the peak are means over the later steps."""

  version: str
  first_step_seconds: float
  step_seconds: float
  sampling_seconds: float
  prompt_tokens_per_step: float
  tokens_per_step: float
  peak_gb: float

  @property
  def needed_flops(self) -> float:
    """The weight products of a step that reads each prompt once: 2 to sample and 6 to train."""
    responses = self.tokens_per_step
    return 8 * (_BODY * (self.prompt_tokens_per_step + responses) + _HEAD * responses)

  @property
  def costs(self) -> dict[str, float]:
    """The figures that trainers are compared on. Less is better."""
    return {
      "step, per token": self.step_seconds / self.tokens_per_step,
      "sampling, per token": self.sampling_seconds / self.tokens_per_step,
      "launch": self.first_step_seconds,
      "memory": self.peak_gb,
    }


def run_trial(
  python: str, trainer: str, work: Workload, settings: Mapping[str, Any], cache: str
) -> Result | None:
  """Runs a trainer in a new process. Returns None if it fails, as a peer may for lack of memory."""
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
    print(f"| {trainer} {settings} | failed with status {done.returncode} |", flush=True)
    print(done.stderr[-2000:], file=sys.stderr)
    return None
  return Result(**json.loads(done.stdout.splitlines()[-1]))


def trials(args: argparse.Namespace) -> Iterator[tuple[str, str, Mapping[str, Any], str]]:
  """Yields each trial's interpreter, trainer, settings and remark."""
  yield sys.executable, "rl_lm", {}, "empty cache"
  for peer in _PEER_SETTINGS:
    if python := getattr(args, peer):
      yield from ((python, peer, s, "") for s in getattr(args, f"{peer}_settings"))
  for settings in args.settings:
    yield sys.executable, "rl_lm", settings, "" if settings else "warm cache"


def compare(work: Workload, args: argparse.Namespace, rate: float) -> None:
  """Prints one workload's table, and how many times less rl_lm takes than the best peer."""
  print(f"| {_COLUMNS.replace('|', ' | ')} |\n{'|---' * 7}|")
  ours, peers = {}, []
  with tempfile.TemporaryDirectory() as cache:
    for python, trainer, settings, remark in trials(args):
      if not (result := run_trial(python, trainer, work, settings, cache)):
        continue
      notes = [f"{key}={value}" for key, value in settings.items()] + [remark] * bool(remark)
      label, seconds = f"{trainer} {result.version} ({', '.join(notes)})", result.step_seconds
      print(
        f"| {label} | {seconds:.1f} | {result.tokens_per_step / seconds:.1f} "
        f"| {result.sampling_seconds:.1f} | {result.first_step_seconds:.1f} "
        f"| {result.peak_gb:.2f} | {result.needed_flops / seconds / rate:.0%} |",
        flush=True,
      )
      if trainer == "rl_lm":
        ours[label] = result.costs
      else:
        peers.append(result.costs)
  for label, costs in ours.items() if peers else ():
    ratios = (f"{name} {min(p[name] for p in peers) / cost:.2f}x" for name, cost in costs.items())
    print(f"\n{label}: {'; '.join(ratios)}")


def command_seconds(flags: Sequence[str], status: int) -> float:
  """Times a command line that ends before any training."""
  start = time.time()
  done = subprocess.run([sys.executable, "-m", "rl_lm.main", *flags], capture_output=True)
  assert done.returncode == status, done.stderr
  return time.time() - start


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
  parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["fixed"])
  parser.add_argument("--steps", type=int, default=3, help="the first is timed apart; at least 2")
  as_json: dict[str, Any] = {"nargs": "*", "type": json.loads, "metavar": "JSON"}
  for peer, sweep in _PEER_SETTINGS.items():
    parser.add_argument(f"--{peer}", metavar="PYTHON", help=f"a Python that has {peer} installed")
    parser.add_argument(f"--{peer}_settings", default=sweep, help="a trial each", **as_json)
  parser.add_argument("--settings", default=[{}], help="rl_lm config keys, a trial each", **as_json)
  args = parser.parse_args()

  rate = float(subprocess.check_output([sys.executable, "-c", _MATMUL_RATE]))
  print(f"Large float32 products run at {rate / 1e9:.0f} GFLOP/s.")
  mistake = command_seconds(["--workdir=unused", "--config.rl.steps=-1"], 2)
  print(f"--help takes {command_seconds(['--help'], 0):.2f} s, and a config error {mistake:.2f} s.")
  for name in args.workloads:
    print(f"\n{name}\n")
    compare(dataclasses.replace(WORKLOADS[name], steps=max(args.steps, 2)), args, rate)


if __name__ == "__main__":
  main()
