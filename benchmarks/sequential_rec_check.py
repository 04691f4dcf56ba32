"""Runs `sequential_rec` for a few steps on Amazon's office products and SmolLM2-135M-Instruct.

  python -m benchmarks.sequential_rec_check DATA FOLDER [train] [oracle]

DATA has MiniOneRec's `Office_Products.item.json`, `valid.csv`, which is trained on, and `test.csv`.
`train` shows that the mechanism works on a real model, with short visits, and says nothing about
what it learns. `oracle` solves the first 256 test visits at the config's own sizes, with no model.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import rl_lm
from rl_lm.commands import datasets
from rl_lm.config import changed
from rl_lm.evaluation.studies import read_metric
from rl_lm.recipes.sequential_rec.oracle import POLICIES, solve
from rl_lm.recipes.sequential_rec.visit import Rules

SHORT: dict[str, Any] = {
  "visit": {"history": 2, "candidates": 4, "title_characters": 24},
  "visit.briefing": "In each turn, write the numbers of {slate} candidates.",
  "supervised": {"steps": 8, "batch_size": 2},
  "supervised.optimizer": {"learning_rate": 2e-4, "warmup_steps": 1},
  "rollout": {"prompts_per_step": 2, "group_size": 4, "max_rows": 4},
  "rollout.max_turns": 3,
  "rollout.max_new_tokens": 64,
  "optimizer.measure_spectrum_every": 0,
  "rl": {"steps": 3, "microbatch_tokens": 256},
  "eval": {"max_examples": 2, "samples": 4},
  "checkpoint.every": 0,
}


def main(data: Path, folder: Path, parts: Sequence[str]) -> None:
  files = {
    "visit.catalog": str(data / "Office_Products.item.json"),
    "data": {"train": str(data / "valid.csv"), "eval": str(data / "test.csv")},
  }
  config = changed(rl_lm.load_config("sequential_rec"), files)
  if "oracle" in parts:
    rules, most = Rules(config), config.visit_figures.oracle_calls
    (examples,) = datasets.read_sets(config, config.data.eval, "test", None).values()
    exact = np.mean([solve(rules, example.fields, most) for example in examples], axis=0)
    for name, (clicks, steps) in zip(POLICIES, exact, strict=True):
      print(f"{name}: {clicks:.3f} clicks per visit, {clicks / steps:.3f} per step")
  if "train" in parts:
    rl_lm.train(changed(config, SHORT), folder)
    print((folder / "metrics.jsonl").read_text())
    assert all(read_metric(folder, "grad_norm").values()), "A step had no gradient."
    assert all(x > 1 for x in read_metric(folder, "reward/steps").values()), "Every user left."


if __name__ == "__main__":
  main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or ("oracle", "train"))
