"""The quickstart on three seeds, against controls that each leave out one of its three methods.

  python -m benchmarks.studies.quickstart FOLDER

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
  "quickstart": {},
  "adamw": {"optimizer.name": "adamw", "optimizer.learning_rate": 6e-5},
  "no_mask": {"trust_region.criterion": ""},
  "binary_reward": {"reward.name": "binary"},
}


def figures(run: Path) -> Figures:
  results = read_json(run / "eval.json")
  after = results["after"]
  return {
    "score before": results["before"]["score"],
    **{name: after[name] for name in ("score", "correct", "wrong")},
    "score, abstention banned": after["sets"]["test_abstention_banned"]["score"],
    "acceptance": statistics.fmean(read_metric(run, "acceptance").values() or [1.0]),
    **{
      f"abstains {time}, level {level}": results[time]["by_level"][level]["abstain"]
      for time in ("before", "after")
      for level in after["by_level"]
    },
  }


if __name__ == "__main__":
  print(rl_lm.sweep("quickstart", sys.argv[1], ARMS, figures=figures).table())
