"""ILQL against fine-tuning on the rewarded rows of the same log.

  python -m benchmarks.studies.ilql FOLDER [TASK]

The log has two responses of the base model of `digit_tasks` to each training prompt of a task,
`rotate` or `add`. All arms take the same steps on the same rows at one rate. ILQL's beta is chosen
on validation prompts, and at a beta of 0 it is a plain clone of the log.
"""

import functools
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

BETAS = (2.0, 4.0, 8.0, 16.0, 32.0)
_HEADS = {"ilql.learning_rate": 3e-3}
ARMS: dict[str, tuple[str, dict[str, Any]]] = {
  "filtered": ("rft", {"rollout.collector": "logged", "rollout.group_size": 1}),
  "one_step": ("ilql", _HEADS),
  "returns": ("ilql", _HEADS | {"ilql.trace_decay": 1.0}),
}


def write_log(testbed: Testbed, task: str, folder: Path, seed: int) -> Figures:
  samples = testbed.sample(testbed.base, task, "train", 2, folder / "samples.json")
  write_rows(folder / "logged.jsonl", samples)
  return {"rows": len(samples), "correct": sum(row["reward"] for row in samples) / len(samples)}


def arm(testbed: Testbed, name: str, log: Path) -> ConfigDict:
  method, own = ARMS[name]
  shared = {
    "model.name": testbed.config.model.name,
    "data.train": str(log),
    "reward": {"name": testbed.config.reward.name, "timeout": 0.0},
    "rollout": {"prompts_per_step": 64, "max_new_tokens": 10, "max_rows": 256},
    "rl": {"steps": 500, "microbatch_tokens": 256},
    "optimizer": {"learning_rate": 2e-3, "measure_spectrum_every": 0},
    "checkpoint.every": 0,
    "log.groups": 0,
  }
  return changed(rl_lm.load_config(method), shared | own)


def main(folder: Path, task: str = "rotate") -> None:
  testbed, folder = Testbed(folder / "testbed"), folder / task
  write = functools.partial(write_log, testbed, task)
  log = rl_lm.sweep("grpo", folder / "log", {"base": write}, [0])
  configs = {name: arm(testbed, name, log.folders["base"][0] / "logged.jsonl") for name in ARMS}
  runs = rl_lm.sweep("grpo", folder / "train", configs).folders

  def scored(name: str | None, split: str, beta: float | None, into: Path, seed: int) -> Figures:
    """No name stands for the base model."""
    keys: dict[str, Any] = {"data.eval": str(testbed.data / f"{task}_{split}.jsonl"), "seed": seed}
    keys |= {} if beta is None else {"value_guided.beta": beta}
    config = changed(configs[name or "filtered"], keys)
    trained = find_trained(config, Workdir(runs[name][seed]), named=False) if name else None
    temperatures = {"sampled": 1.0} | ({"greedy": 0.0} if split == "test" else {})
    found = {}
    for way, temperature in temperatures.items():
      (into / way).mkdir(exist_ok=True)
      decoding = changed(config, {"eval.temperature": temperature})
      found[way] = evaluate(decoding, Workdir(into / way), trained)["after"]["correct"]
    return found

  guided = [name for name, (method, _) in ARMS.items() if method == "ilql"]
  grid = {f"{n}@{b}": functools.partial(scored, n, "validation", b) for n in guided for b in BETAS}
  tuned = rl_lm.sweep("grpo", folder / "betas", grid)
  betas = {n: max((tuned.mean(f"{n}@{b}", "sampled"), -b, b) for b in BETAS)[2] for n in guided}
  arms = {
    "base": functools.partial(scored, None, "test", None),
    "filtered": functools.partial(scored, "filtered", "test", None),
  }
  for name in guided:
    arms |= {f"{name}@{b}": functools.partial(scored, name, "test", b) for b in (0.0, betas[name])}
  tested = rl_lm.sweep("grpo", folder / "test", arms)
  print(log.table(), tuned.table(), tested.table(), sep="\n")


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
