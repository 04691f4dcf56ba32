"""Runs EVOL-RL for three steps on SmolLM2-135M-Instruct, with MATH's and then AIME's problems.

  python -m benchmarks.evol_check MATH500.jsonl MATH_TRAIN.parquet AIME.json FOLDER

The model seldom closes a box within a CPU's budget, so it is first shown MATH-500's shortest
solutions. RL then reads the shortest problems of the other two files, with no answer column. This
shows that the vote and the novelty work on a real model, and says nothing about what it learns.
"""

import json
import sys
from pathlib import Path

import pyarrow.parquet

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.config import changed

_SHARED = {
  "data": {"chat": False, "instruction": "Solution:"},
  "optimizer.measure_spectrum_every": 0,
  "checkpoint.every": 0,
}
_WARM_START = {
  "supervised": {"steps": 10, "batch_size": 6, "target_field": "solution"},
  "supervised.optimizer": {"learning_rate": 2e-4, "warmup_steps": 2},
  "rl.steps": 0,
}
_RL = {
  "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 64},
  "evol_rl.votes": 12,
  "rl": {"steps": 3, "minibatches": 2, "microbatch_tokens": 384},
  "optimizer": {"learning_rate": 1e-5, "warmup_steps": 0},
}


def main(solved: Path, math: Path, aime: Path, folder: Path) -> None:
  rows = map(json.loads, solved.read_text().splitlines())
  short = sorted(rows, key=lambda row: len(row["problem"]) + 4 * len(row["solution"]))[:30]
  write_rows(shown := folder / "shown.jsonl", short)
  keys = _SHARED | _WARM_START | {"data.train": str(shown)}
  rl_lm.train(changed(rl_lm.load_config("grpo"), keys), folder / "warm")

  table = pyarrow.parquet.read_table(math, columns=["prompt"])
  for name, problems in {
    "math": [row["prompt"][-1]["content"] for row in table.to_pylist()],
    "aime": [row["prompt"] for row in json.loads(aime.read_text())],
  }.items():
    questions = ({"question": problem} for problem in sorted(problems, key=len)[:6])
    write_rows(asked := folder / f"{name}.jsonl", questions)
    keys = _SHARED | _RL | {"model.name": str(folder / "warm/hf"), "data.train": str(asked)}
    rl_lm.train(changed(rl_lm.load_config("evol_rl"), keys), folder / name)
    print((folder / name / "metrics.jsonl").read_text())


if __name__ == "__main__":
  main(*map(Path, sys.argv[1:]))
