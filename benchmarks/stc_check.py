"""Runs Stepwise Think-Critique in small on SmolLM2 and GSM8K, and measures the critic's F1.

  python -m benchmarks.stc_check TRAIN.jsonl FOLDER [NAME=LABELLED_FILES ...]

It starts from the GSM8K check's model and problems. Each labelled set, which may be a glob, gives a
seeded sample of its short solutions, since a CPU must read every step after all those before it.
"""

import json
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rl_lm
from benchmarks.gsm8k_check import warm_start
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.commands.modes import run_mode
from rl_lm.config import changed
from rl_lm.data import read_examples
from rl_lm.recipes.stc.labelled import LABELLED, LabelledSteps

_SMALL = {
  "stc": {"problems": 14, "justification_tokens": 12},
  "supervised": {"steps": 18, "batch_size": 4, "target_field": "worked"},
  "supervised.optimizer": {"learning_rate": 3e-4, "warmup_steps": 2},
  "rollout": {"prompts_per_step": 3, "group_size": 4, "max_new_tokens": 96},
  "rl": {"steps": 3, "microbatch_tokens": 512},
  "optimizer.learning_rate": 1e-5,
  "inference.critique_tokens": 32,
}
_SOLUTIONS, _CHARACTERS = 16, 500


def write_sample(source: str, path: Path) -> None:
  rows: list[dict[str, Any]] = [
    {"prompt": example.prompt, "steps": steps, "labels": labels}
    for example in read_examples(source, row_function=LabelledSteps())
    for steps, labels in [zip(*example.fields[LABELLED], strict=True)]
    if len(example.prompt) + sum(map(len, steps)) <= _CHARACTERS
  ]
  print(f"{len(rows)} solutions of {source} are short enough.")
  write_rows(path, random.Random(0).sample(rows, min(_SOLUTIONS, len(rows))))


def main(source: str, folder: Path, labelled: Sequence[str]) -> None:
  config = changed(changed(rl_lm.load_config("stc"), warm_start(Path(source), folder)), _SMALL)
  rl_lm.train(config, workdir := folder / "stc")
  for line in map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines()):
    print({k: v for k, v in line.items() if k.startswith(("reward", "grad_norm", "with_adv"))})
  sets = []
  for name, files in (word.split("=", 1) for word in labelled):
    write_sample(files, folder / f"{name}.jsonl")
    sets.append(f"{name}={folder / name}.jsonl")
  if sets:
    keys = {"data.row_function": "labelled_steps", "eval.temperature": 0.0}
    run_mode("eval", changed(config, keys | {"data.eval": ",".join(sets)}), str(workdir), False)


if __name__ == "__main__":
  main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
