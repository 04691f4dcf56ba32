"""ProMed against an outcome-only reward, and against answering at once.

  python -m benchmarks.studies.promed FOLDER [validation]

A case of `task:findings` has four hidden findings, of which two decide among four conditions, and
the doctor may ask about two. The patient, checker, valuer and teacher are scripted. A seed has
three warm starts, and every arm trains one of them for as many episodes.
"""

import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import rl_lm
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures
from rl_lm.tasks.findings import deciding

SEEDS = {"validation": (0,), "test": (1, 2, 3)}
SHARED: dict[str, Any] = {
  "model.scratch": {"layers": 2, "width": 48, "heads": 4},
  "data.task": {"levels": (4,), "train_examples": 2048, "eval_examples": 256},
  "promed.cases": 1536,
  "rollout.max_turns": 3,
  "information_gain.summary_tokens": 0,
  "supervised": {"steps": 200, "batch_size": 19},
  "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
  "rollout": {"prompts_per_step": 8, "group_size": 8, "max_rows": 64, "temperature": 1.0},
  "objective.kl_coefficient": 0.0,
  "rl": {"steps": 64, "microbatch_tokens": 512},
  "optimizer": {"learning_rate": 1e-3, "measure_spectrum_every": 0},
  "checkpoint.every": 0,
  "log.groups": 0,
}
_AT_ONCE = {"rollout.max_turns": 1}
# One path is no search: the teacher asks at random, and its right dialogues are kept.
_ONE_PATH = {"promed.iterations": 1, "weigh_facts.uniform": True}
WARM_STARTS: dict[str, dict[str, Any]] = {
  "at_once": _AT_ONCE | _ONE_PATH | {"supervised.steps": 50},
  "unsearched": _ONE_PATH,
  "searched": {"promed.iterations": 16, "promed.cases": 384},
}
_OUTCOME = {"rollout.collector": "", "advantage.name": "grpo"}
_SHARP = {"weigh_facts.temperature": 0.25}
ARMS: dict[str, tuple[str, dict[str, Any]]] = {
  "outcome": ("unsearched", _OUTCOME),
  "sig": ("unsearched", {}),
  "at_once": ("at_once", _AT_ONCE | _OUTCOME),
  "sig_sharp": ("unsearched", _SHARP),
  "promed": ("searched", {}),
  "sig_sharp_to_go": ("unsearched", _SHARP | {"information_gain.to_go": True}),
}


def figures(run: Path) -> Figures:
  """`deciding` is the share of the two deciding findings that the doctor heard."""
  results, steps = read_json(run / "eval.json"), read_json(run / "config.json")["rl"]["steps"]
  groups = read_json(run / f"evaluations/test-{steps}.json")["samples"]["test"]
  heard = [
    any(m["role"] == "user" and m["content"].startswith(name) for m in sample["messages"])
    for (sample,) in groups
    for name in deciding(int(sample["prompt"][-1]))
  ]
  return {
    "correct before": results["before"]["correct"],
    "correct": results["after"]["correct"],
    "questions": results["after"]["turns"] - 1,
    "deciding": statistics.fmean(heard),
  }


def main(folder: Path, split: str = "test") -> None:
  config, seeds = changed(rl_lm.load_config("promed:tiny"), SHARED), SEEDS[split]

  def trial(start: str, keys: dict[str, Any], workdir: Path, seed: int) -> Figures:
    if not ((warm := folder / "warm" / f"{start}_{seed}") / "hf").exists():
      only_warm = {"rl.steps": 0, "data.eval": "", "seed": seed}
      rl_lm.train(changed(config, WARM_STARTS[start] | only_warm), warm)
    model = {"model.name": str(warm / "hf"), "supervised.steps": 0, "seed": seed}
    rl_lm.train(changed(config, model | keys | {"data.eval": f"task:findings/{split}"}), workdir)
    return figures(workdir)

  arms = {name: functools.partial(trial, *arm) for name, arm in ARMS.items()}
  print(rl_lm.sweep(config, folder / split, arms, seeds).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
