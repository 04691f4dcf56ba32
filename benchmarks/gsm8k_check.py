"""Runs configs for three steps on SmolLM2-135M-Instruct and GSM8K, and prints what they logged.

  python -m benchmarks.gsm8k_check TRAIN.jsonl FOLDER CONFIG ... [KEY=VALUE ...]

The model solves almost none of GSM8K, which would leave every group flat. So it is first shown the
calculations of the 64 shortest two-step problems, and RL then samples those same problems. This
shows that a method's mechanism works on a real model, and says nothing about what it learns.
"""

import ast
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rl_lm
from rl_lm.config import changed

_PROMPTS = {"data": {"chat": False, "instruction": "Answer:"}, "rollout.max_new_tokens": 32}
_QUIET = {"optimizer.measure_spectrum_every": 0, "checkpoint.every": 0}


def easy_rows(path: Path) -> list[dict[str, str]]:
  rows = []
  for row in map(json.loads, path.read_text().splitlines()):
    steps, gold = re.findall("<<(.*?)>>", row["answer"]), row["answer"].rpartition("#### ")[2]
    if len(steps) == 2 and steps[1].endswith(f"={gold}") and len(gold) <= 2:
      rows.append(row | {"worked": "\n".join([*steps, f"#### {gold}"])})
  whole = [row for row in rows if "." not in row["worked"]]
  return sorted(whole, key=lambda row: len(row["question"]))[:64]


def warm_start(source: Path, folder: Path) -> dict[str, Any]:
  """Returns the keys that name the easy problems, and the model that was shown them."""
  data, model = folder / "train.jsonl", folder / "warm/hf"
  keys = _PROMPTS | _QUIET | {"data.train": str(data)}
  if not model.exists():
    folder.mkdir(parents=True, exist_ok=True)
    data.write_text("".join(json.dumps(row) + "\n" for row in easy_rows(source)))
    supervised = {
      "supervised": {"steps": 16, "batch_size": 12, "target_field": "worked"},
      "supervised.optimizer": {"learning_rate": 2e-4, "warmup_steps": 2},
      "rl.steps": 0,
    }
    rl_lm.train(changed(rl_lm.load_config("grpo"), keys | supervised), model.parent)
  return keys | {"model.name": str(model)}


def main(source: str, folder: str, words: Sequence[str]) -> None:
  shared = warm_start(Path(source), Path(folder))
  pairs = (word.split("=", 1) for word in words if "=" in word)
  own = {key: _literal(value) for key, value in pairs}
  for name in (word for word in words if "=" not in word):
    config, workdir = rl_lm.load_config(name), Path(folder, Path(name).stem)
    size = min(config.rollout.group_size, 4)
    small = {
      "rollout": {"prompts_per_step": 16 // size, "group_size": size},
      "rl": {"steps": 3, "minibatches": min(config.rl.minibatches, 2)},
      "optimizer.learning_rate": 1e-5,
    }
    rl_lm.train(changed(changed(config, shared | small), own), workdir)
    print((workdir / "metrics.jsonl").read_text())


def _literal(text: str) -> Any:
  try:
    return ast.literal_eval(text)
  except (ValueError, SyntaxError):
    return text


if __name__ == "__main__":
  main(sys.argv[1], sys.argv[2], sys.argv[3:])
