"""Runs HeaPA for a few steps on MATH, with SmolLM2-135M-Instruct writing the variants.

  python -m benchmarks.heapa_check MATH_TRAIN.parquet FOLDER

The file has chat prompts and `reward_model.ground_truth`. The model can neither solve the problems
nor follow the request for a variant. So a warm start shows it the answers of the twelve shortest of
level 1 and scripted rewritings of them, and RL starts from those same problems. This shows that the
mechanism works on a real model with a real teacher, and says nothing about what it learns.
"""

import sys
from pathlib import Path

import pyarrow.parquet

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.config import changed


def main(source: str, folder: Path) -> None:
  rows = [
    {"prompt": row["prompt"], "answer": gold, "shown": rf"\boxed{{{gold}}}"}
    for row in pyarrow.parquet.read_table(source).to_pylist()
    if row["level"] == "Level 1" and (gold := row["reward_model"]["ground_truth"]).isdigit()
  ]
  rows.sort(key=lambda row: len(row["prompt"][-1]["content"]))
  write_rows(folder / "train.jsonl", rows[:12])
  keys = {
    "data": {"train": str(folder / "train.jsonl"), "answer_field": "answer"},
    "teach_variants.lessons": 2.0,
    "supervised": {"steps": 10, "batch_size": 8, "target_field": "shown"},
    "supervised.optimizer": {"learning_rate": 2e-4, "warmup_steps": 2},
    "heapa": {"variant_prompt": "Change a number: {problem}", "variant_opening": ""},
    "heapa.variant_tokens": 32,
    "heapa.teacher_tokens": 64,
    "rollout": {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 12},
    "optimizer": {"learning_rate": 1e-5, "measure_spectrum_every": 0},
    "rl.steps": 7,
    "checkpoint.every": 0,
  }
  rl_lm.train(changed(rl_lm.load_config("heapa"), keys), folder / "run")
  for path in (*sorted(folder.glob("run/variants/*")), folder / "run/metrics.jsonl"):
    print(path.read_text())


if __name__ == "__main__":
  main(sys.argv[1], Path(sys.argv[2]))
