"""Runs RLSF for three steps on SmolLM2-135M-Instruct and GSM8K's questions, with no answers.

  python -m benchmarks.rlsf_check TRAIN.jsonl TEST.jsonl FOLDER CONFIG ...

`rlsf` starts from the model of `gsm8k_check`, which was shown these questions' solutions and writes
its answers after `=`. `rlsf_dpo` starts from the model as published, which writes free text, so
the cue must find its answers.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rl_lm
from benchmarks.gsm8k_check import easy_rows, warm_start
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.config import changed

_BY_DELIMITER = {
  "cot_decoding.opening": "=",  # What follows #### is copied, with a confidence of 1.
  "rlsf": {"prompts": 8, "reward_steps": 3, "pairs_per_step": 8},
  "rollout.prompts_per_step": 8,
  "rl.epochs": 1,
  "eval.max_examples": 8,
}
_BY_CUE = {
  "data.instruction": "Answer in two sentences.",
  "rlsf": {"prompts": 4, "branches": 4},
  "rollout": {"prompts_per_step": 2, "max_new_tokens": 112},
  "eval.max_examples": 2,
}


def main(train: Path, test: Path, folder: Path, names: Sequence[str]) -> None:
  questions, tested = folder / "questions.jsonl", folder / "test.jsonl"
  write_rows(questions, ({"question": row["question"]} for row in easy_rows(train)))
  write_rows(tested, easy_rows(test))
  shared: dict[str, Any] = {
    "data.train": str(questions),
    "data.eval": str(tested),
    "rl": {"steps": 3, "microbatch_tokens": 256},
    "optimizer.measure_spectrum_every": 0,
  }
  for name in names:
    own = _BY_DELIMITER | warm_start(train, folder) if name == "rlsf" else _BY_CUE
    rl_lm.train(changed(changed(rl_lm.load_config(name), own), shared), folder / name)
    for log in ("self_feedback/summary.json", "reward_model/metrics.jsonl", "metrics.jsonl"):
      if (path := folder / name / log).exists():
        print(path.read_text())


if __name__ == "__main__":
  main(Path(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
