"""How much of two RL experts' gains each merger keeps.

  python -m benchmarks.studies.merging FOLDER

Each baseline takes the best of its options on validation prompts, for each seed. ISO is run both
as it comes and with its one option tuned.
"""

import functools
import itertools
import statistics
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import rl_lm
from benchmarks.studies.digit_tasks import OPPOSED, SEEDS, SEPARATE, Testbed, checkpoints
from rl_lm import merging
from rl_lm.evaluation.studies import Figures, Study
from rl_lm.types import PyTree

SCALES = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 2.5)
DENSITIES = (0.05, 0.2, 0.5, 1.0)
# By arm: the method, and the values to try of each option.
MERGERS: dict[str, tuple[str, dict[str, Sequence[float]]]] = {
  "iso": ("iso", {}),
  "iso_tuned": ("iso", {"keep_ratio": (0.5, 0.7, 0.9, 1.0)}),
  "average": ("average", {}),
  "task_arithmetic": ("task_arithmetic", {"scale": SCALES}),
  "ties": ("ties", {"scale": SCALES, "density": DENSITIES}),
  "dare": ("dare", {"scale": SCALES, "drop": (0.1, 0.5, 0.9)}),
  "tsv": ("tsv", {"scale": SCALES}),
  "ram": ("ram", {"scale": SCALES, "threshold": (1e-5, 1e-3, 3e-3)}),
  "orthomerge": ("orthomerge", {"scale": SCALES, "density": DENSITIES}),
}


def compare(bed: Testbed, tasks: Sequence[str]) -> Study:
  workdirs = bed.train("rl", {task: {} for task in tasks})

  @functools.cache
  def experts(seed: int) -> list[PyTree]:
    return [bed.weights([*checkpoints(run).values()][-1]) for run in workdirs[seed]]

  def accuracies(weights: PyTree, split: str, folder: Path) -> dict[str, float]:
    return {task: bed.accuracy(weights, task, split, folder) for task in tasks}

  def scored(weights: PyTree, folder: Path, seed: int) -> Figures:
    found, base = accuracies(weights, "test", folder), accuracies(bed.base, "test", folder)
    kept = [
      (found[task] - base[task]) / (bed.accuracy(expert, task, "test", folder) - base[task])
      for task, expert in zip(tasks, experts(seed), strict=True)
    ]
    return {"retention": statistics.fmean(kept), **found}

  def merged(method: str, grid: Mapping[str, Sequence[float]], folder: Path, seed: int) -> Figures:
    def merge(options: Mapping[str, float]) -> PyTree:
      return merging.merge(bed.base, experts(seed), method, **options)

    tried = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    best = max(tried, key=lambda x: sum(accuracies(merge(x), "validation", folder).values()))
    return {**scored(merge(best), folder, seed), **best}

  arms = {
    "base": lambda folder, seed: scored(bed.base, folder, seed),
    "first_expert": lambda folder, seed: scored(experts(seed)[0], folder, seed),
    "second_expert": lambda folder, seed: scored(experts(seed)[1], folder, seed),
    **{name: functools.partial(merged, *merger) for name, merger in MERGERS.items()},
  }
  return rl_lm.sweep(bed.config, bed.folder / "+".join(tasks), arms, SEEDS)


if __name__ == "__main__":
  testbed = Testbed(Path(sys.argv[1]))
  for pair in (SEPARATE, OPPOSED):
    print(compare(testbed, pair).table(), end="\n\n", flush=True)
