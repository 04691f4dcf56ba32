"""Measures the report's size and CPU time on made-up logs. docs/report.md has the results.

python -m benchmarks.report [--folder=DIR]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from rl_lm.evaluation.report import write_report

METRICS = ["reward", "entropy", "length", "grad_norm", *(f"own/{i}" for i in range(36))]
# Runs, the steps of each, and the characters of a completion.
CASES = [(1, 100, 200), (1, 10_000, 2000), (100, 200, 200)]


def make_run(folder: Path, steps: int, characters: int, seed: int) -> Path:
  """Writes 40 metrics and 16 samples for each step."""
  folder.mkdir(parents=True)
  walks = np.random.default_rng(seed).normal(size=(steps, len(METRICS))).cumsum(axis=0)
  sample = {"prompt": "Why?", "completion": "so " * (characters // 3), "reward": 1.0}
  with (
    (folder / "metrics.jsonl").open("w") as metrics,
    (folder / "samples.jsonl").open("w") as samples,
  ):
    for step, values in enumerate(walks.tolist(), 1):
      print(json.dumps({"step": step, **dict(zip(METRICS, values, strict=True))}), file=metrics)
      for example in range(16):
        print(json.dumps({"step": step, "example": example, **sample}), file=samples)
  return folder


def main(root: Path) -> None:
  print("| Runs | Steps of each | Logs, MB | Page, MB | CPU seconds |\n|---|---|---|---|---|")
  for count, steps, characters in CASES:
    folder = root / f"{count}x{steps}"
    runs = [make_run(folder / f"run_{seed}", steps, characters, seed) for seed in range(count)]
    logs = sum(path.stat().st_size for path in folder.rglob("*.jsonl")) / 1e6
    started = time.process_time()
    page = write_report(folder, runs).stat().st_size / 1e6
    seconds = time.process_time() - started
    print(f"| {count} | {steps:,} | {logs:.1f} | {page:.2f} | {seconds:.2f} |")


if __name__ == "__main__":
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--folder", help="a new folder in which to keep the logs and the pages")
  with tempfile.TemporaryDirectory() as temporary:
    main(Path(parser.parse_args().folder or temporary))
