"""Runs ProMed for a few steps on MediQ's cases and SmolLM2-135M-Instruct.

  python -m benchmarks.promed_check all_dev_good.jsonl FOLDER [searched] [written]

That model is also the patient, the valuer and the teacher, and the default encoder checks the
facts. `searched` values and searches the four shortest cases that have three or four facts and more
than one sentence. So weak a teacher asks nothing of use, so `written` is shown a question about
each of two of them, and RL samples those two. This shows that the mechanism works on a real model,
and says nothing about what it learns.
"""

import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.config import changed
from rl_lm.evaluation.studies import read_metric

QUESTIONS = ("What does the drug bind to?", "Does he develop hematuria?")
SHARED: dict[str, Any] = {
  "patient.model": "",
  "dialogue": {"briefing": 'Write "{question}" to ask, or "{answer}".', "last_call": " Answer."},
  "consultation.reply_tokens": 16,
  "weigh_facts.exact_facts": 3,
  "promed": {"iterations": 3, "width": 2, "turn_tokens": 16},
  "supervised": {"steps": 6, "batch_size": 2},
  "supervised.optimizer": {"learning_rate": 3e-3, "warmup_steps": 1},
  "rollout": {"prompts_per_step": 2, "max_rows": 8, "max_turns": 2, "max_new_tokens": 64},
  "optimizer": {"learning_rate": 1e-4, "measure_spectrum_every": 0},
  "rl": {"steps": 3, "microbatch_tokens": 384},
  "checkpoint.every": 0,
}


def train(workdir: Path, rows: Sequence[dict[str, Any]], keys: dict[str, Any]) -> None:
  write_rows(data := workdir / "train.jsonl", rows)
  rl_lm.train(
    changed(rl_lm.load_config("promed"), SHARED | keys | {"data.train": str(data)}), workdir
  )


def main(source: Path, folder: Path, parts: Sequence[str]) -> None:
  rows = map(json.loads, source.read_text().splitlines())
  short = [row for row in rows if len(row["facts"]) in (3, 4) and len(row["context"]) > 1]
  short.sort(key=lambda row: len(str([row["facts"], row["question"], row["options"]])))
  searched, written = folder / "searched", folder / "written"
  if "searched" in parts:
    train(searched, short[:4], {"rl.steps": 0})
    print((searched / "search/dialogues.jsonl").read_text())
  if "written" in parts:
    if (searched / "shapley").exists():  # The cases are the same, so they need no valuing again.
      shutil.copytree(searched / "shapley", written / "shapley", dirs_exist_ok=True)
    shown = [
      row | {"turns": f"question: {question}\nanswer: {row['answer_idx']}"}
      for row, question in zip(short, QUESTIONS, strict=False)
    ]
    train(written, shown, {"supervised.target_field": "turns"})
    print((written / "metrics.jsonl").read_text())
    assert all(read_metric(written, "grad_norm").values()), "A step had no gradient."
    assert any(read_metric(written, "reward/gain").values()), "No question gained a fact."


if __name__ == "__main__":
  main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or ("searched", "written"))
