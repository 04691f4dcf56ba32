"""Runs `tools` or `coding` for three steps on SmolLM2-135M-Instruct, and prints what it logged.

  python -m benchmarks.tools_check tools GSM8K_TRAIN.jsonl FOLDER
  python -m benchmarks.tools_check coding HumanEval.jsonl.gz FOLDER

For `tools`, a warm start shows the GSM8K check's problems, each solved by one call to the
calculator. `coding` takes the shortest problems, with no warm start. This shows that both work on a
real model, and says nothing about what it learns.
"""

import gzip
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rl_lm
from benchmarks.gsm8k_check import easy_rows
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.config import changed
from rl_lm.rollout.tools import written_call

_SHARED = {
  "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 80},
  "rl": {"steps": 3, "microbatch_tokens": 512},
  "optimizer": {"learning_rate": 1e-5, "measure_spectrum_every": 0},
  "checkpoint.every": 0,
}
_WARM_START = {
  "supervised": {"steps": 14, "batch_size": 2, "target_field": "worked"},
  "supervised.optimizer": {"learning_rate": 3e-4, "warmup_steps": 2},
}


def _with_calls(source: Path) -> Iterator[dict[str, Any]]:
  for row in easy_rows(source)[:8]:
    first, second, answer = row["worked"].splitlines()
    (inner, result), outer = first.split("="), second.partition("=")[0]
    call = written_call("calculator", {"expression": outer.replace(result, f"({inner})", 1)})
    yield row | {"worked": call + answer}


def _shortest(source: Path) -> list[dict[str, Any]]:
  rows = map(json.loads, gzip.decompress(source.read_bytes()).splitlines())
  return sorted(rows, key=lambda row: len(row["prompt"]))[:6]


def main(name: str, source: Path, folder: Path) -> None:
  rows, own = (_with_calls(source), _WARM_START) if name == "tools" else (_shortest(source), {})
  write_rows(data := folder / "train.jsonl", rows)
  keys = _SHARED | own | {"data.train": str(data)}
  rl_lm.train(changed(rl_lm.load_config(name), keys), folder / "run")
  print((folder / "run/metrics.jsonl").read_text())


if __name__ == "__main__":
  main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
