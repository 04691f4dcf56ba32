"""Long-term reward against myopic reward, beside the exact values of the user who is simulated.

  python -m benchmarks.studies.sequential_rec FOLDER [validation]

A visit of `task:bait` has up to ten steps and three candidates: bait, a good item and a dud. Both
arms of a seed start from one model of clicks, and train for as many visits.
"""

import sys
from pathlib import Path
from typing import Any

import rl_lm
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures
from rl_lm.tasks.bait import BAIT

SEEDS = {"validation": (0,), "test": (1, 2, 3)}
SHARED: dict[str, Any] = {
  "model.scratch": {"layers": 2, "width": 48, "heads": 4},
  "data.task": {"train_examples": 2048, "eval_examples": 256},
  "supervised": {"steps": 300, "batch_size": 16},
  "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
  "rollout": {"prompts_per_step": 8, "group_size": 8, "max_rows": 64},
  "rollout.max_turns": 10,
  "rollout.max_new_tokens": 72,
  "rl": {"steps": 60, "microbatch_tokens": 512},
  "optimizer": {"learning_rate": 1e-3, "measure_spectrum_every": 0},
  "eval.samples": 4,
  "checkpoint.every": 0,
  "log.groups": 0,
}
ARMS = {"myopic": {"turn_returns.discount": 0.0}, "long_term": {"turn_returns.discount": 1.0}}


def figures(run: Path) -> Figures:
  """Also the shares of bait at a visit's first step, and at the tenth, where it is the best."""
  results, steps = read_json(run / "eval.json"), read_json(run / "config.json")["rl"]["steps"]
  found: dict[str, float | None] = {
    f"per {unit} {time}": results[time][f"clicks_per_{unit}"]
    for unit in ("step", "visit")
    for time in ("before", "after")
  }
  groups = read_json(run / f"evaluations/test-{steps}.json")["samples"]["test"]
  for step in (1, 10):
    shown = [
      any(f"{turn['content']}. {item}" in sample["prompt"] for item in BAIT.items)
      for group in groups
      for sample in group
      for turn in sample["messages"][::2][step - 1 : step]
    ]
    found[f"bait at {step}"] = sum(shown) / len(shown) if shown else None
  return found


def main(folder: Path, split: str = "test") -> None:
  config = changed(rl_lm.load_config("sequential_rec:tiny"), SHARED)
  config.data.eval = f"task:bait/{split}"
  study = rl_lm.sweep(config, folder / split, ARMS, SEEDS[split], figures)
  print(study.table())
  after = read_json(study.folders["myopic"][SEEDS[split][0]] / "eval.json")["after"]
  print({name: round(after[name], 4) for name in after["figures"] if "/" in name})


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
