"""Whether RL experts merge better than supervised ones of the same accuracy.

  python -m benchmarks.studies.experts FOLDER

Every expert has the same optimizer, rate and prompts a step, and is taken from its first checkpoint
that reaches `MATCHED` on validation prompts. The folder may be that of the study `merging`, whose
base model and RL experts are then used again.
"""

import functools
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import rl_lm
from benchmarks.studies.digit_tasks import SEEDS, SEPARATE, Testbed, checkpoints, write_rows
from rl_lm import merging, objectives
from rl_lm.evaluation.studies import Figures
from rl_lm.types import PyTree

MATCHED = 0.8
MERGERS = ("average", "task_arithmetic", "ties", "dare_ties")  # With their default options.

positive_only = objectives.group_advantage(lambda r: np.maximum(objectives.dr_grpo(r), 0))


def rejection_sample(bed: Testbed) -> Path:
  """Returns a folder with the base model's right responses to each task's training prompts."""

  def write(folder: Path, seed: int) -> Figures:
    for task in SEPARATE:
      samples = bed.sample(bed.base, task, "train", 4, folder / "samples.json")
      right = [{"question": x["prompt"], "answer": x["completion"]} for x in samples if x["reward"]]
      write_rows(folder / f"{task}.jsonl", right)
    return {}

  return rl_lm.sweep(bed.config, bed.folder / "sampled", {"right": write}, [0]).folders["right"][0]


def paradigms(bed: Testbed) -> dict[str, dict[str, dict[str, Any]]]:
  """Returns the config keys of each way to train, by task."""
  supervised = {
    "supervised.steps": bed.config.rl.steps,
    "supervised.batch_size": bed.config.rollout.prompts_per_step,
    "supervised.optimizer.learning_rate": bed.config.optimizer.learning_rate,
    "rl.steps": 0,
  }
  # The working is new to the base model, and takes longer to learn.
  worked = {"supervised.target_field": "worked", "supervised.steps": 240, "checkpoint.every": 6}
  sampled = rejection_sample(bed)
  return {
    "rl": {t: {} for t in SEPARATE},
    "rl_positive": {
      t: {"advantage.name": "benchmarks.studies.experts:positive_only"} for t in SEPARATE
    },
    "rft": {t: {**supervised, "supervised.data": str(sampled / f"{t}.jsonl")} for t in SEPARATE},
    "sft": {t: {**supervised, **worked} for t in SEPARATE},
  }


def matched(bed: Testbed, task: str, workdir: Path, folder: Path) -> tuple[int, PyTree]:
  """Returns the first checkpoint that is accurate enough: its step and its weights."""
  for step, checkpoint in checkpoints(workdir).items():
    weights = bed.weights(checkpoint)
    if bed.accuracy(weights, task, "validation", folder) >= MATCHED:
      return step, weights
  raise RuntimeError(f"No checkpoint of {workdir} reaches {MATCHED}, so it cannot be matched.")


def measure(bed: Testbed, runs: Mapping[int, Sequence[Path]], folder: Path, seed: int) -> Figures:
  """Returns the figures of one pair of experts, as means over the two tasks."""
  found = [matched(bed, task, run, folder) for task, run in zip(SEPARATE, runs[seed], strict=True)]
  steps, experts = zip(*found, strict=True)

  def accuracy(models: Sequence[PyTree]) -> float:
    pairs = zip(models, SEPARATE, strict=True)
    return statistics.fmean(bed.accuracy(model, task, "test", folder) for model, task in pairs)

  alone, diagnosis = accuracy(experts), merging.diagnose(bed.base, experts)
  each = ("update_norm", "spectral_drift", "kappa")
  between = ("conflict_norm", "scale_free_conflict", "conflict_rate", "cosine")
  return {
    "steps": statistics.fmean(steps),
    "accuracy": alone,
    **{
      f"change by {name}": accuracy([merging.merge(bed.base, experts, name)] * 2) / alone - 1
      for name in MERGERS
    },
    **{name: statistics.fmean(x[name] for x in diagnosis["experts"]) for name in each},
    **{name: diagnosis["pairs"][0][name] for name in between},
  }


def main(root: Path) -> None:
  bed = Testbed(root)
  arms = {
    name: functools.partial(measure, bed, bed.train(name, changes))
    for name, changes in paradigms(bed).items()
  }
  print(rl_lm.sweep(bed.config, root / "paradigms", arms, SEEDS).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]))
