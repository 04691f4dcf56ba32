"""DPO, IPO and RLHF against supervised training on the chosen responses, and a reward model alone.

  python -m benchmarks.studies.preferences FOLDER

The base model answers the task `rotate` with one of four rotations of the prompt's digits. Two
different samples make a pair, which is labelled by Bradley-Terry on a hidden reward, so many labels
are noise. One such reward wants the right rotation, and the other the largest. No arm sees anything
but the pairs and their prompts. Each makes as many updates, on as many examples. Its rate is the
best of four on validation prompts, with a seed that is then not used again.
"""

import functools
import math
import random
import statistics
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.digit_tasks import SEEDS, Testbed, write_rows
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures, Study
from rl_lm.model.weights import load_weights
from rl_lm.types import PyTree

ARMS = ("supervised", "dpo", "ipo", "rlhf", "reward_model")
RATES = (3e-5, 1e-4, 3e-4, 1e-3)
_TUNING_SEED = 100
_UPDATES, _BATCH = 90, 32
_WARM_UPDATES, _REWARD_UPDATES = 20, 40  # Of RLHF's. PPO has the rest.

_Sample: TypeAlias = Mapping[str, Any]


class _Taste(NamedTuple):
  reward: Callable[[_Sample], float]
  sharpness: float  # The log-odds that a unit of reward adds to a label.


def _is_rotation(sample: _Sample) -> bool:
  return len(sample["completion"]) == 4 and sample["completion"] in sample["prompt"][:4] * 2


def _first_digit(sample: _Sample) -> float:
  return int(sample["completion"][0]) if _is_rotation(sample) else 0


TASTES = {"largest": _Taste(_first_digit, 0.5), "right": _Taste(lambda x: x["reward"], 2.0)}


def _write_pairs(bed: Testbed, taste: _Taste, folder: Path, seed: int) -> Figures:
  """Also returns how well the hidden reward itself ranks each split, with its ties as halves."""
  draws, found = random.Random(seed), dict[str, float]()
  for split in ("train", "validation", "test"):
    samples = bed.sample(bed.base, "rotate", split, 2, folder / "samples.json")
    rows, agreement = [], []
    for first, second in zip(samples[::2], samples[1::2], strict=True):
      if first["completion"] == second["completion"] or first["truncated"] or second["truncated"]:
        continue
      wins = 1 / (1 + math.exp(taste.sharpness * (taste.reward(second) - taste.reward(first))))
      chosen, rejected = (first, second) if draws.random() < wins else (second, first)
      texts = {"chosen": chosen["completion"], "rejected": rejected["completion"]}
      rows.append({"prompt": first["prompt"], **texts})
      agreement.append((1 + np.sign(taste.reward(chosen) - taste.reward(rejected))) / 2)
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


def _judged(bed: Testbed, taste: _Taste, split: str, weights: PyTree) -> dict[str, float]:
  count = 2 if split == "test" else 1
  samples = bed.sample(weights, "rotate", split, count, bed.folder / "samples.json")
  return {
    "true reward": statistics.fmean(map(taste.reward, samples)),
    "no rotation": 1 - statistics.fmean(map(_is_rotation, samples)),
  }


def _figures(bed: Testbed, taste: _Taste, split: str, run: Path) -> Figures:
  """For RLHF, `pair accuracy` is its reward model's."""
  found = {}
  if read_json(run / "config.json")["objective"]["name"] != "bradley_terry":
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), bed.base)
    found = _judged(bed, taste, split, load_weights(run / "hf", abstract))
  for results in (run / "reward_model/eval.json", run / "eval.json"):
    if results.exists():
      return found | {"pair accuracy": read_json(results)["after"]["reward"]}
  return found


def _best_rate(tuning: Study, arm: str) -> float:
  figure = "pair accuracy" if arm == "reward_model" else "true reward"
  return max(RATES, key=lambda rate: tuning.mean(f"{arm}@{rate:g}", figure))


def compare(bed: Testbed, taste: _Taste, folder: Path) -> None:
  labels = {"labels": functools.partial(_write_pairs, bed, taste)}
  data = rl_lm.sweep(bed.config, folder / "pairs", labels, [0])
  config = functools.partial(_config, bed, data.folders["labels"][0])

  grid = {f"{arm}@{rate:g}": config(arm, rate, "validation") for arm in ARMS for rate in RATES}
  figures = functools.partial(_figures, bed, taste, "validation")
  tuning = rl_lm.sweep(bed.config, folder / "rates", grid, [_TUNING_SEED], figures)
  print(folder.name, data.table(), tuning.table(), sep="\n\n", flush=True)

  rates = {arm: _best_rate(tuning, arm) for arm in ARMS}
  arms = {f"{arm}@{rate:g}": config(arm, rate, "test") for arm, rate in rates.items()}
  figures = functools.partial(_figures, bed, taste, "test")
  study = rl_lm.sweep(bed.config, folder / "test", arms, SEEDS, figures)
  base = _judged(bed, taste, "test", bed.base)
  print(study.table(), f"The base: {base}", sep="\n\n", flush=True)


def main(folder: Path) -> None:
  bed = Testbed(folder / "testbed")
  for name, taste in TASTES.items():
    compare(bed, taste, folder / name)


if __name__ == "__main__":
  main(Path(sys.argv[1]))
