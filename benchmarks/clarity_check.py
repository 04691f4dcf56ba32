"""Runs CLARity for a few steps on MediQ, with SmolLM2-135M as the policy and 360M as the judge.

  python -m benchmarks.clarity_check all_dev_good.jsonl FOLDER

The policy is first shown the format on the shortest questions, with some answers that contradict
their verdicts. This shows that the mechanism works on real models, and says nothing about what it
learns.
"""

import json
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.config import changed
from rl_lm.data.option_sets import OptionSets, braced, listed

POLICY, JUDGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
# Ways to reject an option, and to accept it.
_SHOWN = (("Wrong.", "This is incorrect."), ("Correct.", "This is right."))


def shortest(source: Path) -> list[dict[str, Any]]:
  rows = map(json.loads, source.read_text().splitlines())
  return sorted(rows, key=lambda row: len(OptionSets()(row)["prompt"]))


def train(rows: Sequence[dict[str, Any]], folder: Path) -> None:
  draws, shown = random.Random(0), []
  for row in rows[:24]:
    said = {row["answer_idx"] if draws.random() < 0.75 else draws.choice(list(row["options"]))}
    reasoning = listed({x: draws.choice(_SHOWN[x in said]) for x in row["options"]})
    answer = braced(row["answer_idx"])
    shown.append(row | {"worked": f"<think>\n{reasoning}\n</think><answer>{answer}</answer>"})
  folder.mkdir(parents=True, exist_ok=True)
  for name, part in (("shown", shown), ("train", rows[:12]), ("test", rows[24:28])):
    write_rows(folder / f"{name}.jsonl", part)
  small = {
    "model.name": POLICY,
    "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "test.jsonl")},
    "data.chat": False,
    "data.instruction": "Reply:",
    "supervised": {"steps": 12, "batch_size": 4, "data": str(folder / "shown.jsonl")},
    "supervised.target_field": "worked",
    "supervised.optimizer": {"learning_rate": 4e-4, "warmup_steps": 2},
    "clarity": {"refine_steps": 2, "reformulate": 0.25, "rank_samples": 4},
    "judge": {"model": JUDGE, "ask": "each"},
    "rewriter.model": JUDGE,
    "rollout": {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 56, "max_rows": 16},
    "rl": {"steps": 2, "minibatches": 1, "microbatch_tokens": 512},
    "optimizer": {"learning_rate": 1e-5, "measure_spectrum_every": 0},
    "checkpoint.every": 0,
    "log.groups": 4,
  }
  rl_lm.train(changed(rl_lm.load_config("clarity"), small), folder / "run")
  for log in ("refine/metrics.jsonl", "metrics.jsonl"):
    print((folder / "run" / log).read_text())


if __name__ == "__main__":
  train(shortest(Path(sys.argv[1])), Path(sys.argv[2]))
