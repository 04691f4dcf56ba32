"""The policy-gradient family on one task, with the same number of sampled episodes for each.

  python -m benchmarks.studies.family FOLDER

Each arm is a shipped config on the `rotate` task of `digit_tasks`. Its learning rate is the best of
three on validation prompts, with a seed that is then not used again.
"""

import statistics
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.digit_tasks import Testbed
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures, read_metric

STEPS, EPISODES = 20, 128
RATES = (2e-4, 5e-4, 1.2e-3)
_TUNING_SEED = 100
_CRITIC = {"value_head.learning_rate": 1e-2}
_IN_GROUPS = {"rollout.prompts_per_step": EPISODES // 8, "rollout.group_size": 8}
_LIMITS = ("clip_low", "clip_high", "dual_clip", "capped", "importance_truncated")

# The config, and what else differs.
ARMS: dict[str, tuple[str, dict[str, Any]]] = {
  **{name: (name, {}) for name in ("grpo", "dr_grpo", "rloo", "reinforce_pp")},
  "ppo": ("ppo", _CRITIC | {"rl.epochs": 1}),
  "actor_critic": ("actor_critic", _CRITIC | {"rl.minibatches": 1}),
  # Without groups they see eight times as many prompts. These two tell that from the method.
  "ppo_in_groups": ("ppo", _CRITIC | _IN_GROUPS),
  "reinforce_pp_in_groups": ("reinforce_pp", _IN_GROUPS),
  # Two rounds a step, for half of the steps, give as many episodes and updates as the others have.
  "dapo": ("dapo", {"dynamic_sampling.rounds": 2, "rl": {"steps": STEPS // 2, "minibatches": 8}}),
  **{name: (name, {}) for name in ("gspo", "cispo", "tic_grpo", "grpo2")},
  "dual_clip": ("grpo", {"objective.surrogate": "dual_clip"}),
  "kl": ("grpo", {"objective.kl_coefficient": 0.04}),
  "bfloat16_sampler": ("grpo", {"rollout.dtype": "bfloat16"}),
  "bfloat16_sampler_corrected": (
    "grpo",
    {"rollout.dtype": "bfloat16", "objective.correction": "truncated_importance"},
  ),
}


def arm(testbed: Testbed, name: str, split: str, rate: float) -> ConfigDict:
  method, own = ARMS[name]
  config, base = rl_lm.load_config(method), testbed.config
  shared = {
    "model.name": base.model.name,
    "data.train": str(testbed.data / "rotate_train.jsonl"),
    "data.eval": str(testbed.data / f"rotate_{split}.jsonl"),
    "reward": {"name": config.reward.name.replace("math", base.reward.name), "timeout": 0.0},
    "rollout": {"max_new_tokens": 10, "max_rows": 256},
    "rollout.prompts_per_step": EPISODES // config.rollout.group_size,
    "rl": {"steps": STEPS, "minibatches": 4, "epochs": 1, "microbatch_tokens": 512},
    "optimizer": {"learning_rate": rate, "measure_spectrum_every": 0},
    "checkpoint.every": 0,
    "log.groups": 0,
  }
  return changed(changed(config, shared), own)


def figures(run: Path) -> Figures:
  results, lines = read_json(run / "eval.json"), read_metric(run, "entropy")
  shares = {limit: read_metric(run, f"{limit}_fraction").values() for limit in _LIMITS}
  return {
    "correct before": results["before"]["correct"],
    "correct": results["after"]["correct"],
    "last entropy": lines[max(lines)],
    "sampled tokens": sum(read_metric(run, "completion_tokens").values()),
    **{limit: statistics.fmean(found) if found else None for limit, found in shares.items()},
  }


def main(folder: Path) -> None:
  testbed = Testbed(folder / "testbed")
  grid = {f"{name}@{r}": arm(testbed, name, "validation", r) for name in ARMS for r in RATES}
  tuned = rl_lm.sweep("grpo", folder / "rates", grid, [_TUNING_SEED], figures)
  scores = {name: [tuned.mean(f"{name}@{rate}", "correct") for rate in RATES] for name in ARMS}
  rates = {name: RATES[found.index(max(found))] for name, found in scores.items()}
  arms = {f"{name}@{rate}": arm(testbed, name, "test", rate) for name, rate in rates.items()}
  tested = rl_lm.sweep("grpo", folder / "test", arms, figures=figures)
  print(tuned.table(), tested.table(), sep="\n")


if __name__ == "__main__":
  main(Path(sys.argv[1]))
