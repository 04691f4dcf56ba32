"""Runs `taosr_agrl` for a few steps on SmolLM2-135M-Instruct and ESCI, and prints what it logged.

  python -m benchmarks.esci_check PAIRS.csv EXAMPLES.parquet PRODUCTS FOLDER

The CSV has the columns query, product_text and esci_label, and gives the warm start and the test.
RL reads the other two, which are in the official layout. It is meant for extracts of a few dozen
rows: it shows that the method's parts work on a real model, and says nothing about what it learns.
"""

import sys
from pathlib import Path

import rl_lm
from rl_lm.config import changed


def main(pairs: str, examples: str, products: str, folder: str) -> None:
  keys = {
    "data": {"train": examples, "eval": f"{pairs}@test"},
    "graded_rows": {"products": products, "item_characters": 60},
    "supervised": {"data": f"{pairs}@train", "steps": 20, "batch_size": 3},
    "supervised.optimizer": {"learning_rate": 2e-4, "warmup_steps": 2},
    "taosr_agrl": dict(hinted_share=0.6, offline_samples=4, keep_unsolved=True, balance=2.0),
    "rollout": {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 28, "max_rows": 16},
    "rl": {"steps": 3, "microbatch_tokens": 256},
    "optimizer": {"learning_rate": 1e-5, "measure_spectrum_every": 0},
    "eval.max_examples": 16,
    "checkpoint.every": 0,
    "log.groups": 8,
  }
  rl_lm.train(changed(rl_lm.load_config("taosr_agrl"), keys), folder)
  print(Path(folder, "metrics.jsonl").read_text())


if __name__ == "__main__":
  main(*sys.argv[1:])
