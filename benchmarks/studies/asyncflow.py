"""The quickstart on stale batches, with and without its trust region, on three seeds.

  python -m benchmarks.studies.asyncflow FOLDER

All arms of a seed share its warm start, and take the same steps on the same prompts. Run again,
it resumes.
"""

import json
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.studies.quickstart import print_table, run_arms

ARMS: dict[str, dict[str, Any]] = {
  f"{mask or 'no'}_mask_{lag}": {
    "trust_region.criterion": mask,
    "rollout.max_staleness": lag,
    "eval.ban_abstention": False,
  }
  for mask in ("", "combined")
  for lag in (0, 1, 8)
}


def figures(folder: Path, results: Mapping[str, Any]) -> dict[str, float]:
  """Returns what the study reports of one run."""
  steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
  trained = [step for step in steps if "mismatch" in step]

  def mean(name: str, default: str) -> float:
    return statistics.mean(step.get(name, step[default]) for step in trained)

  return {
    "Score before": results["before"]["score"],
    "Score after": results["after"]["score"],
    "Mismatch": mean("mismatch", "mismatch"),
    "Mismatch of the episodes kept": mean("accepted_mismatch", "mismatch"),
    "Acceptance": statistics.mean(step.get("acceptance", 1.0) for step in trained),
    "Acceptance, first 20 steps": statistics.mean(s.get("acceptance", 1.0) for s in trained[:20]),
  }


if __name__ == "__main__":
  print_table(run_arms(Path(sys.argv[1]), ARMS, figures))
