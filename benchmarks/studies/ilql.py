"""ILQL against cloning, of all logged responses and of the rewarded ones.

  python -m benchmarks.studies.ilql FOLDER

The log has two responses of the base model of `digit_tasks` to each training prompt of `rotate`. In
the noisy log a quarter of the rewards are flipped. All arms take the same steps on the same rows at
one rate, and only ILQL's beta is chosen, on validation prompts.
"""

import functools
import random
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.digit_tasks import Testbed, write_rows
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands.inspect_model import evaluate
from rl_lm.commands.trained import find_trained
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures

FLIPPED = {"clean": 0.0, "noisy": 0.25}
BETAS = (0.0, 2.0, 4.0, 8.0, 16.0, 32.0)
_CLONING = {"rollout.collector": "logged", "rollout.group_size": 1}
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
  "cloning": ("rft", _CLONING | {"rejection.accept": "all"}),
  "filtered": ("rft", _CLONING),
  "ilql": ("ilql", {}),
}


def write_logs(testbed: Testbed, folder: Path, seed: int) -> Figures:
  samples = testbed.sample(testbed.base, "rotate", "train", 2, folder / "samples.json")
  draws = random.Random(seed)
  for name, share in FLIPPED.items():
    rows = (row | {"reward": abs(row["reward"] - (draws.random() < share))} for row in samples)
    write_rows(folder / f"{name}.jsonl", rows)
  return {"rows": len(samples), "correct": sum(row["reward"] for row in samples) / len(samples)}


def arm(testbed: Testbed, method: str, log: Path) -> ConfigDict:
  name, own = METHODS[method]
  shared = {
    "model.name": testbed.config.model.name,
    "data.train": str(log),
    "reward": {"name": testbed.config.reward.name, "timeout": 0.0},
    "rollout": {"prompts_per_step": 64, "max_new_tokens": 10, "max_rows": 256},
    "rl": {"steps": 200, "microbatch_tokens": 1024},
    "optimizer": {"learning_rate": 1e-3, "measure_spectrum_every": 0},
    "checkpoint.every": 0,
    "log.groups": 0,
  }
  return changed(rl_lm.load_config(name), shared | own)


def main(folder: Path) -> None:
  testbed = Testbed(folder / "testbed")
  logs = rl_lm.sweep("grpo", folder / "logs", {"base": functools.partial(write_logs, testbed)}, [0])
  configs = {
    f"{log}_{method}": arm(testbed, method, logs.folders["base"][0] / f"{log}.jsonl")
    for log in FLIPPED
    for method in METHODS
  }
  runs = rl_lm.sweep("grpo", folder / "train", configs).folders

  def scored(name: str, split: str, beta: float | None, into: Path, seed: int) -> Figures:
    keys: dict[str, Any] = {"data.eval": str(testbed.data / f"rotate_{split}.jsonl"), "seed": seed}
    config = changed(configs[name], keys | ({} if beta is None else {"value_guided.beta": beta}))
    trained = find_trained(config, Workdir(runs[name][seed]), named=False)
    temperatures = {"sampled": 1.0} | ({"greedy": 0.0} if split == "test" else {})
    found = {}
    for way, temperature in temperatures.items():
      (into / way).mkdir(exist_ok=True)
      decoding = changed(config, {"eval.temperature": temperature})
      found[way] = evaluate(decoding, Workdir(into / way), trained)["after"]["correct"]
    return found

  guided = [f"{log}_ilql" for log in FLIPPED]
  grid = {f"{n}@{b}": functools.partial(scored, n, "validation", b) for n in guided for b in BETAS}
  tuned = rl_lm.sweep("grpo", folder / "betas", grid)
  betas = {n: max((tuned.mean(f"{n}@{b}", "sampled"), -b, b) for b in BETAS)[2] for n in guided}
  arms = {name: functools.partial(scored, name, "test", betas.get(name)) for name in configs}
  tested = rl_lm.sweep("grpo", folder / "test", arms)
  print(logs.table(), tuned.table(), betas, tested.table(), sep="\n")


if __name__ == "__main__":
  main(Path(sys.argv[1]))
