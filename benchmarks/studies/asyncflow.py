"""The quickstart on stale batches, with and without its trust region, on three seeds.

  python -m benchmarks.studies.asyncflow FOLDER

All arms of a seed share its warm start, and take the same steps on the same prompts.
"""

import statistics
import sys
from pathlib import Path
from typing import Any

import rl_lm
from rl_lm.checkpoints.files import read_json
from rl_lm.evaluation.studies import Figures, read_metric

ARMS: dict[str, dict[str, Any]] = {
  f"{mask or 'no'}_mask_{lag}": {
    "trust_region.criterion": mask,
    "rollout.max_staleness": lag,
    "eval.ban_abstention": False,
  }
  for mask in ("", "combined")
  for lag in (0, 1, 8)
}


def figures(run: Path) -> Figures:
  results = read_json(run / "eval.json")
  logged = {
    name: read_metric(run, name) for name in ("mismatch", "accepted_mismatch", "acceptance")
  }
  return {
    "score before": results["before"]["score"],
    "score": results["after"]["score"],
    **{name: statistics.fmean(steps.values()) for name, steps in logged.items() if steps},
  }


if __name__ == "__main__":
  print(rl_lm.sweep("quickstart", sys.argv[1], ARMS, figures=figures).table())
