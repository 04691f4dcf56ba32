"""Runs `prpo` for three steps on SmolLM2-135M-Instruct and a table, and prints what it logged.

  python -m benchmarks.prpo_check TABLE FOLDER

A short warm start teaches the model to answer with a label alone. This shows that the mechanism
works on a real model, and says nothing about what it learns.
"""

import sys
from pathlib import Path

import rl_lm
from rl_lm.config import changed


def main(table: str, folder: Path) -> None:
  keys = {
    "data": {"train": f"{table}@train", "eval": f"{table}@test"},
    "supervised": {"steps": 2, "batch_size": 4},
    "supervised.optimizer": {"learning_rate": 3e-5, "warmup_steps": 0},
    "rollout": {"prompts_per_step": 2, "max_new_tokens": 4},
    "rl": {"steps": 3, "microbatch_tokens": 384},
    "optimizer": {"learning_rate": 2e-6, "measure_spectrum_every": 0},
    "eval.max_examples": 2,
    "checkpoint.every": 0,
  }
  rl_lm.train(changed(rl_lm.load_config("prpo"), keys), folder)
  print((folder / "metrics.jsonl").read_text())


if __name__ == "__main__":
  main(sys.argv[1], Path(sys.argv[2]))
