"""Rejection-sampling fine-tuning against GRPO on equally many samples, and best-of-N against N.

  python -m benchmarks.studies.rejection_sampling FOLDER

The task is `rotate` of `digit_tasks`. Each arm's rate is the best of four on validation prompts,
with a seed that is then not used again. Best-of-N samples from the base model.
"""

import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.digit_tasks import Testbed, ends_right
from rl_lm.checkpoints.files import read_json
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands.inspect_model import evaluate
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures

RATES = (2e-4, 5e-4, 1.2e-3, 3e-3)
_TUNING_SEED = 100
# Each samples 2,560 responses, and takes 80 updates.
_ITERATED = {"rl.steps": 20, "rl.minibatches": 4, "rollout.prompts_per_step": 16}
_ONCE = {"rl.steps": 1, "rl.minibatches": 20, "rl.epochs": 4, "rollout.prompts_per_step": 320}
ARMS: dict[str, tuple[str, dict[str, Any]]] = {
  "grpo": ("grpo", _ITERATED),
  "rft": ("rft", _ITERATED),
  "rft_once": ("rft", _ONCE),
}


def unsure(
  prompts: Sequence[str], completions: Sequence[str], answer: Sequence[str], **_: Any
) -> list[float]:
  """The grade plus unit normal noise. As with a reward model, equal responses get equal errors."""
  grades = zip(prompts, completions, ends_right(completions, answer), strict=True)
  return [grade + random.Random(prompt + text).gauss() for prompt, text, grade in grades]


def arm(testbed: Testbed, name: str, split: str, rate: float) -> ConfigDict:
  method, own = ARMS[name]
  shared = {
    "model.name": testbed.config.model.name,
    "data.train": str(testbed.data / "rotate_train.jsonl"),
    "data.eval": str(testbed.data / f"rotate_{split}.jsonl"),
    "reward": {"name": testbed.config.reward.name, "timeout": 0.0},
    "rollout": {"max_new_tokens": 10, "max_rows": 256},
    "rl.microbatch_tokens": 256,
    "optimizer": {"learning_rate": rate, "measure_spectrum_every": 0},
    "checkpoint.every": 0,
    "log.groups": 0,
  }
  return changed(rl_lm.load_config(method), shared | own)


def figures(run: Path) -> Figures:
  results = read_json(run / "eval.json")
  return {"correct before": results["before"]["correct"], "correct": results["after"]["correct"]}


def best_of_16(config: ConfigDict, scorer: str) -> Any:
  def trial(folder: Path, seed: int) -> Figures:
    keys = {"eval.collector": "best_of_n", "best_of_n": {"n": 16, "scorer": scorer}, "seed": seed}
    after = evaluate(changed(config, keys), Workdir(folder), None)["after"]
    return {name: value for name, value in after.items() if name.startswith("best_of_")}

  return trial


def main(folder: Path) -> None:
  testbed = Testbed(folder / "testbed")
  grid = {f"{name}@{r}": arm(testbed, name, "validation", r) for name in ARMS for r in RATES}
  tuned = rl_lm.sweep("grpo", folder / "rates", grid, [_TUNING_SEED], figures)
  rates = {n: max((tuned.mean(f"{n}@{r}", "correct"), -r, r) for r in RATES)[2] for n in ARMS}
  arms = {f"{name}@{rate}": arm(testbed, name, "test", rate) for name, rate in rates.items()}
  tested = rl_lm.sweep("grpo", folder / "fine_tuning", arms, figures=figures)

  base = changed(arm(testbed, "grpo", "test", 0.0), {"eval.max_examples": 256})
  noisy = "benchmarks.studies.rejection_sampling:unsure"
  scorers = {"likelihood": "likelihood", "noisy": noisy, "oracle": base.reward.name}
  trials = {name: best_of_16(base, scorer) for name, scorer in scorers.items()}
  chosen = rl_lm.sweep("grpo", folder / "best_of_n", trials)
  print(tuned.table(), tested.table(), chosen.table(), sep="\n")


if __name__ == "__main__":
  main(Path(sys.argv[1]))
