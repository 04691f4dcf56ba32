"""Curates DafnyBench's short programs, and trains SmolLM2-135M-Instruct on them for a few steps.

  python -m benchmarks.dafny_check DAFNYBENCH_TEST.json FOLDER [FORM]

The model knows no Dafny, which would leave every group flat. So the warm start shows it the very
programs that RL then samples, at a high temperature so that they vary. This shows that curation and
the reward work on a real model and real programs, and says nothing about what it learns.
"""

import sys
from pathlib import Path

import rl_lm
from rl_lm.config import changed


def main(source: str, folder: Path, form: str = "whole") -> None:
  keys = {
    "data": {"train": source, "chat": False},
    "dafny_programs": {"form": form, "worded": False, "max_characters": 140},
    "dafny.supervised_share": 1.0,
    "supervised": {"steps": 7, "batch_size": 3},
    "supervised.optimizer": {"learning_rate": 2e-4, "warmup_steps": 1},
    "rollout": {"prompts_per_step": 3, "max_new_tokens": 72, "temperature": 1.2},
    "optimizer.measure_spectrum_every": 0,
    "rl": {"steps": 3, "microbatch_tokens": 256},
    "checkpoint.every": 0,
    "log.groups": 4,
  }
  rl_lm.train(changed(rl_lm.load_config("dafny"), keys), folder)
  print((folder / "metrics.jsonl").read_text())


if __name__ == "__main__":
  main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
