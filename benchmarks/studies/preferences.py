"""DPO, IPO and RLHF against supervised training on the chosen responses, and a reward model alone.

  python -m benchmarks.studies.preferences FOLDER

The hidden reward is 1 for a right answer to the task `rotate`. Two different samples of the base
model make a pair, which is labelled by Bradley-Terry on that reward, so many labels are noise. No
arm sees anything but the pairs and their prompts. Each makes as many updates, on as many examples.
Its rate is the best of three on validation prompts, with a seed that is then not used again.
"""

import functools
import math
import random
import statistics
import sys
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.digit_tasks import SEEDS, Testbed, write_rows
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures, Study
from rl_lm.model.weights import load_weights

ARMS = ("supervised", "dpo", "ipo", "rlhf", "reward_model")
RATES = (1e-4, 3e-4, 1e-3)
_TUNING_SEED = 100
_UPDATES, _BATCH = 90, 32
_WARM_UPDATES, _REWARD_UPDATES = 20, 40  # Of RLHF's. PPO has the rest.
_SHARPNESS = 2.0  # A right answer beats a wrong one 88% of the time.


def _write_pairs(bed: Testbed, folder: Path, seed: int) -> Figures:
  """Also returns how well the hidden reward itself ranks each split, with its ties as halves."""
  draws, found = random.Random(seed), dict[str, float]()
  for split in ("train", "validation", "test"):
    samples = bed.sample(bed.base, "rotate", split, 2, folder / "samples.json")
    rows, agreement = [], []
    for first, second in zip(samples[::2], samples[1::2], strict=True):
      if first["completion"] == second["completion"] or first["truncated"] or second["truncated"]:
        continue
      wins = 1 / (1 + math.exp(_SHARPNESS * (second["reward"] - first["reward"])))
      chosen, rejected = (first, second) if draws.random() < wins else (second, first)
      texts = {"chosen": chosen["completion"], "rejected": rejected["completion"]}
      rows.append({"prompt": first["prompt"], **texts})
      agreement.append((1 + chosen["reward"] - rejected["reward"]) / 2)
    write_rows(folder / f"{split}.jsonl", rows)
    found |= {f"{split} pairs": len(rows), f"{split} ceiling": statistics.fmean(agreement)}
  return found


def _config(bed: Testbed, pairs: Path, arm: str, rate: float, split: str) -> ConfigDict:
  common = {
    "model.name": bed.config.model.name,
    "data": {"train": str(pairs / "train.jsonl"), "eval": str(pairs / f"{split}.jsonl")},
    "rollout": {"prompts_per_step": _BATCH, "max_new_tokens": 10, "max_rows": 256},
    "rl": {"steps": _UPDATES, "microbatch_tokens": 128, "minibatches": 1, "epochs": 1},
    "optimizer": {"learning_rate": rate, "measure_spectrum_every": 0},
    "supervised": {"batch_size": _BATCH, "optimizer.learning_rate": rate},
    "checkpoint.every": 0,
    "log.groups": 0,
  }
  own: dict[str, dict[str, Any]] = {
    "supervised": {"supervised.steps": _UPDATES, "rl.steps": 0, "data.eval": ""},
    "rlhf": {
      "supervised.steps": _WARM_UPDATES,
      "rlhf": {"reward_steps": _REWARD_UPDATES, "reward_learning_rate": 1e-3},
      "bradley_terry.learning_rate": 1e-2,
      "value_head.learning_rate": 1e-2,
      "rl.steps": _UPDATES - _WARM_UPDATES - _REWARD_UPDATES,
    },
    "reward_model": {"bradley_terry.learning_rate": 1e-2},
  }
  config = rl_lm.load_config("dpo" if arm == "supervised" else arm)
  return changed(changed(config, common), own.get(arm, {}))


def _figures(bed: Testbed, split: str, run: Path) -> Figures:
  """For RLHF, `pair accuracy` is its reward model's."""
  found = {}
  if read_json(run / "config.json")["objective"]["name"] != "bradley_terry":
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), bed.base)
    weights = load_weights(run / "hf", abstract)
    found["true reward"] = bed.accuracy(weights, "rotate", split, bed.folder)
  for results in (run / "reward_model/eval.json", run / "eval.json"):
    if results.exists():
      return found | {"pair accuracy": read_json(results)["after"]["reward"]}
  return found


def _best_rate(tuning: Study, arm: str) -> float:
  figure = "pair accuracy" if arm == "reward_model" else "true reward"
  return max(RATES, key=lambda rate: tuning.mean(f"{arm}@{rate:g}", figure))


def main(folder: Path) -> None:
  bed = Testbed(folder / "testbed")
  labels = {"labels": functools.partial(_write_pairs, bed)}
  data = rl_lm.sweep(bed.config, folder / "pairs", labels, [0])
  config = functools.partial(_config, bed, data.folders["labels"][0])

  grid = {f"{arm}@{rate:g}": config(arm, rate, "validation") for arm in ARMS for rate in RATES}
  figures = functools.partial(_figures, bed, "validation")
  tuning = rl_lm.sweep(bed.config, folder / "rates", grid, [_TUNING_SEED], figures)
  print(tuning.table(), flush=True)

  rates = {arm: _best_rate(tuning, arm) for arm in ARMS}
  arms = {f"{arm}@{rate:g}": config(arm, rate, "test") for arm, rate in rates.items()}
  figures = functools.partial(_figures, bed, "test")
  study = rl_lm.sweep(bed.config, folder / "test", arms, SEEDS, figures)
  base = bed.accuracy(bed.base, "rotate", "test", folder)
  print(data.table(), study.table(), f"The base's true reward is {base:.3f}.", sep="\n\n")


if __name__ == "__main__":
  main(Path(sys.argv[1]))
