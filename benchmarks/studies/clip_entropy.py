"""What each clip does to entropy, and whether the controller holds a target.

python -m benchmarks.studies.clip_entropy FOLDER [validation]
"""

import math
import statistics
import sys
from pathlib import Path
from typing import Any

import rl_lm
from benchmarks.studies.rising_digits import SEEDS, held_out, on_task
from rl_lm.evaluation.studies import Figures, Study, read_metric

COMMON = {"rl": {"steps": 40, "minibatches": 2, "epochs": 4}, "rollout.prompts_per_step": 16}


def widths(low: float, high: float) -> dict[str, Any]:
  return {"objective.clip_low": low, "objective.clip_high": high}


def target(entropy: float) -> dict[str, Any]:
  return {"rl.hooks": ("target_entropy",), "target_entropy.target": entropy}


RANDOM = {
  "no_clip": widths(1.0, math.inf),
  "low_0.1": widths(0.1, math.inf),
  "high_0.1": widths(1.0, 0.1),
  "symmetric": widths(0.2, 0.2),
  "dapo": widths(0.2, 0.28),
  "preserving": widths(0.15, math.inf),
  "target_1.5": target(1.5),
}
TRUE = {
  "symmetric": widths(0.2, 0.2),
  "preserving": widths(0.15, math.inf),
  "target_0.7": target(0.7),
  "target_0.9": target(0.9),
  "target_first": target(0.0),
}


def figures(run: Path) -> Figures:
  def logged(name: str) -> list[float]:
    return list(read_metric(run, name).values())

  found = {
    "first entropy": logged("entropy")[0],
    "entropy": statistics.fmean(logged("entropy")[-10:]),
    # One rare token can swamp a step's estimate.
    "KL": statistics.median(logged("divergence/sequence_kl")),
    **{
      f"{side} clip": statistics.fmean(logged(f"clip_{side}_fraction")) for side in ("low", "high")
    },
  }
  if pushes := logged("target_entropy/push"):
    found["push"] = statistics.fmean(pushes[-10:])
  return found | (held_out(run) if (run / "eval.json").exists() else {})


def against_no_clip(study: Study) -> str:
  """The arms of a seed draw the same prompts and rewards, so their differences are paired."""
  control, lines = study.values("no_clip", "entropy"), []
  for arm in list(RANDOM)[1:]:
    gaps = [x - y for x, y in zip(study.values(arm, "entropy"), control, strict=True)]
    spread, above = statistics.stdev(gaps), sum(gap > 0 for gap in gaps)
    lines.append(f"{arm}: {statistics.fmean(gaps):+.3f} ± {spread:.3f}, above in {above} seeds")
  return "\n".join(lines)


def main(folder: Path, split: str = "test") -> None:
  def sweep(name: str, arms: dict[str, Any], keys: dict[str, Any], seeds: int) -> Study:
    config = on_task("clip_entropy:symmetric", folder, split, COMMON | keys)
    study = rl_lm.sweep(config, folder / split / name, arms, SEEDS[split][:seeds], figures)
    print(f"{name}\n{study.table()}")
    return study

  random = {"optimizer.learning_rate": 2e-4, "reward.name": "random", "data.eval": ""}
  study = sweep("random_reward", RANDOM, random, 5)
  if split == "test":
    print(against_no_clip(study))
  sweep("true_reward", TRUE, {"optimizer.learning_rate": 3e-4}, 3)


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
