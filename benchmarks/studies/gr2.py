"""GR2's RL stage, with and without its reward's condition, against SFT and the incoming order.

  python -m benchmarks.studies.gr2 FOLDER [validation]

The task is `task:shoppers`, with the recipe's own retriever and a scripted teacher. Each seed runs
the whole pipeline: its own IDs, mid-training, traces and SFT, from which the other arms go on.
"""

import functools
import statistics
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures, read_metric
from rl_lm.recipes.gr2.semantic_ids import IdTokens

SEEDS = {"validation": (0,), "test": (1, 2, 3)}
_SHOWN = ("recall@1", "recall@3", "ndcg@3", "ndcg@5")
_RL_STEPS, _PROMPTS, _GROUP, _BATCH = 24, 64, 4, 16


def tokens(*, config: ConfigDict) -> list[str]:
  """The model reads bytes, so the fixed parts of a response get a token each."""
  return [*IdTokens(config=config), '{"reason":"', '","ranking":[', "]}"]


def on_task(split: str) -> ConfigDict:
  """Returns the config of all the stages before RL."""
  settings = {
    "model.new_tokens": "benchmarks.studies.gr2:tokens",
    "model.scratch": {"layers": 2, "width": 64, "heads": 4},
    "data.eval": f"task:shoppers/{split}",
    "data.task": {"train_examples": 8000, "eval_examples": 600},
    "ranked_lists.candidates": 5,
    "semantic_ids.steps": 300,
    "gr2": {"mid_steps": 50, "mid_learning_rate": 1e-2, "traces": 6000, "targeted_share": 0.0},
    "gr2.every_position": False,
    "supervised": {"steps": 1200, "batch_size": _BATCH},
    "supervised.optimizer": {"name": "muon", "learning_rate": 2e-2, "decay": "cosine"},
    "rollout": {"prompts_per_step": _PROMPTS, "group_size": _GROUP, "max_rows": 128},
    "rollout.max_new_tokens": 26,
    "dynamic_sampling.rounds": 1,  # Refills would make the budgets differ.
    "rl": {"steps": 0, "microbatch_tokens": 256},
    "optimizer": {"learning_rate": 3e-4, "decay": "cosine", "measure_spectrum_every": 0},
    "checkpoint.every": 0,
    "log.groups": 0,
  }
  return changed(rl_lm.load_config("gr2:tiny"), settings)


def figures(run: Path) -> Figures:
  results = read_json(run / "eval.json")["after"]
  sampled = list(read_metric(run, "reward/copied").values())[-_RL_STEPS // 3 :]
  return {name: results[name] for name in (*_SHOWN, "copied", "malformed")} | {
    "copied in training": statistics.fmean(sampled) if sampled else None
  }


def incoming(starts: dict[int, Path], folder: Path, seed: int) -> Figures:
  results = read_json(starts[seed] / "eval.json")["after"]
  return {name: results[f"incoming/{name}"] for name in _SHOWN}


def going_on(config: ConfigDict, starts: dict[int, Path], folder: Path, seed: int) -> Figures:
  """Trains the model of this seed's SFT further, under the same IDs."""
  start = {"model.name": str(starts[seed] / "hf"), "gr2.mid_steps": 0, "seed": seed}
  start["semantic_ids.file"] = str(starts[seed] / "semantic_ids.json")
  rl_lm.train(changed(config, start), folder / "run")
  return figures(folder / "run")


def main(folder: Path, split: str = "test") -> None:
  config, seeds = on_task(split), SEEDS[split]
  starts = dict(rl_lm.sweep(config, folder / split, {"sft": {}}, seeds, figures).folders["sft"])
  rl = {"supervised.steps": 0, "rl.steps": _RL_STEPS}
  further: dict[str, dict[str, Any]] = {
    # As many traces as RL samples responses.
    "longer_sft": {
      "supervised.steps": _RL_STEPS * _PROMPTS * _GROUP // _BATCH,
      "supervised.optimizer.learning_rate": 3e-3,
    },
    "unconditional": rl | {"rank_gain.conditional": False},
    "gr2": rl,
  }
  arms: dict[str, Any] = {"incoming": functools.partial(incoming, starts), "sft": {}}
  for name, changes in further.items():
    arms[name] = functools.partial(going_on, changed(config, changes), starts)
  print(rl_lm.sweep(config, folder / split, arms, seeds, figures).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
