"""The quickstart on three seeds, against controls that each leave out one of its three methods.

  python -m benchmarks.studies.quickstart FOLDER

All arms of a seed share its warm start, and take the same steps on the same prompts. Run again,
it resumes.
"""

import contextlib
import json
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import rl_lm

SEEDS = (0, 1, 2)
ARMS: dict[str, dict[str, Any]] = {
  "quickstart": {},
  "adamw": {"optimizer.name": "adamw"},
  "no_mask": {"trust_region.criterion": ""},
  "binary_reward": {"reward.name": "binary"},
}


def train(folder: Path, seed: int, changes: Mapping[str, Any]) -> dict[str, Any]:
  """Runs the quickstart with some keys changed, and returns its evaluation."""
  config = rl_lm.load_config("quickstart")
  config.update_from_flattened_dict({"seed": seed, **changes})
  with contextlib.redirect_stdout(sys.stderr):
    return rl_lm.train(config, folder)


def figures(folder: Path, results: Mapping[str, Any]) -> dict[str, float]:
  """Returns what the study reports of one run."""
  before, after = results["before"], results["after"]
  steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
  return {
    "Score before": before["score"],
    "Score after": after["score"],
    "Score after, abstention banned": after["sets"]["test_abstention_banned"]["score"],
    "Correct after": after["correct"],
    "Wrong after": after["wrong"],
    **{
      f"Abstains {time}, level {level}": results[time]["by_level"][level]["abstain"]
      for time in ("before", "after")
      for level in after["by_level"]
    },
    "Acceptance": statistics.mean(step.get("acceptance", 1.0) for step in steps),
  }


def print_table(columns: Mapping[str, Sequence[Mapping[str, float]]]) -> None:
  """Prints each column's runs: one run's figures, or the mean and deviation of several."""
  print("\n| |", " | ".join(columns), "|\n|---" + "|---" * len(columns) + "|")
  for row in next(iter(columns.values()))[0]:
    cells = []
    for runs in columns.values():
      values = [run[row] for run in runs]
      spread = f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else ""
      cells.append(f"{statistics.mean(values):.3f}{spread}")
    print(f"| {row} |", " | ".join(cells), "|")


def run_arms(
  folder: Path,
  arms: Mapping[str, Mapping[str, Any]],
  describe: Callable[[Path, Mapping[str, Any]], dict[str, float]],
) -> dict[str, list[dict[str, float]]]:
  """Trains every arm from each seed's warm start, and returns the arms' figures by seed."""
  found: dict[str, list[dict[str, float]]] = {arm: [] for arm in arms}
  for seed in SEEDS:
    root = folder / f"seed_{seed}"
    train(root / "warm_start", seed, {"rl.steps": 0, "data.eval": ""})
    warm = {"model.name": str(root / "warm_start/hf"), "supervised.steps": 0}
    for arm, changes in arms.items():
      found[arm].append(describe(root / arm, train(root / arm, seed, {**warm, **changes})))
  return found


def main() -> None:
  found = run_arms(Path(sys.argv[1]), ARMS, figures)
  print_table({f"Seed {seed}": [run] for seed, run in zip(SEEDS, found["quickstart"], strict=True)})
  print_table(found)


if __name__ == "__main__":
  main()
