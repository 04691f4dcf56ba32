"""RLSF with PPO and with DPO, against the starting model and against CoT decoding of it.

  python -m benchmarks.studies.rlsf FOLDER [validation]

The task is to add five digits. The starting model was shown a guess six times in ten, which is
one too high half the time, and otherwise running totals from either end. The first token says
which. The rows that RLSF trains on have no answers.
"""

import functools
import itertools
import random
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies import digit_tasks
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.checkpoints.files import read_json
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.commands.inspect_model import evaluate
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures

STEPS, RESPONSES, BRANCHES = 80, 64, 3
_SEEDS = {"validation": (100,), "test": (0, 1, 2)}
_SPLITS = {"validation": slice(256), "test": slice(256, 1280), "train": slice(1280, 5376)}
_QUIET = {"optimizer.measure_spectrum_every": 0, "checkpoint.every": 0, "log.groups": 0}


def _worked(digits: str, draws: random.Random) -> str:
  (form,) = draws.choices("gfb", (6, 2, 2))
  *totals, total = itertools.accumulate(map(int, digits[::-1] if form == "b" else digits))
  if form == "g":
    return f"g #{total + draws.randint(0, 1)}"
  return " ".join([form, *(f"{so_far:02}" for so_far in totals[1:]), f"#{total}"])


def _write_data(folder: Path, seed: int) -> Figures:
  draws = random.Random(seed)
  numbers = ["".join(digits) for digits in itertools.product("123456789", repeat=5)]
  draws.shuffle(numbers)
  for split, part in _SPLITS.items():
    rows = [{"question": f"{n}=", "answer": f"#{sum(map(int, n))}"} for n in numbers[part]]
    unanswered = ({"question": row["question"]} for row in rows)
    write_rows(folder / f"{split}.jsonl", unanswered if split == "train" else rows)
  rest = numbers[_SPLITS["train"].stop :][:30_000]
  shown = ({"question": f"{n}=", "answer": _worked(n, draws)} for n in rest)
  write_rows(folder / "base.jsonl", shown)
  return {}


def starting_model(folder: Path) -> tuple[Path, Path]:
  """Returns the data's folder and the model's. As trials, so that only one process writes them."""
  data = rl_lm.sweep("grpo", folder / "data", {"rows": _write_data}, [0]).folders["rows"][0]
  training = {
    "model.name": "scratch",
    "data.train": str(data / "base.jsonl"),
    "reward.name": "none",
    "supervised": {"steps": 380, "batch_size": 48},
    "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
    "rl": {"steps": 0, "microbatch_tokens": 512},
  }
  run = rl_lm.sweep("grpo", folder / "base", {"base": training | _QUIET}, [0]).folders["base"][0]
  return data, run / "hf"


def arms(folder: Path, split: str) -> dict[str, ConfigDict]:
  data, model = starting_model(folder)
  shared = {
    "model": {"name": str(model), "lora.rank": 0},
    "data": {"train": str(data / "train.jsonl"), "eval": str(data / f"{split}.jsonl")},
    "reward": {"name": f"{digit_tasks.__name__}:ends_right", "timeout": 0.0},
    "rollout": {"max_new_tokens": 16, "max_rows": 192},
    "rl": {"steps": STEPS, "microbatch_tokens": 512},
    "rlsf": {"prompts": 512, "branches": BRANCHES},
    "cot_decoding.opening": "#",
  }

  def arm(name: str, changes: dict[str, Any]) -> ConfigDict:
    return changed(changed(rl_lm.load_config(name), shared | _QUIET), changes)

  reward_model = {"reward_steps": 40, "reward_learning_rate": 3e-4}
  return {
    "ppo": arm(
      "rlsf", {"rollout.prompts_per_step": RESPONSES, "rlsf": reward_model, "rl.epochs": 1}
    ),
    "dpo": arm("rlsf_dpo", {"rollout.prompts_per_step": RESPONSES // 2}),
  }


def _results(run: Path) -> Figures:
  """Also gives the share of answers that show their working."""
  last = max((run / "evaluations").glob("*-*.json"), key=lambda p: int(p.stem.split("-")[1]))
  summary, samples = (saved := read_json(last))["summary"], saved["samples"]["test"]
  worked = sum(sample["completion"][:1] in "fb" for (sample,) in samples) / len(samples)
  names = ("correct", "ece", "confidence", "auroc", "with_confidence", "cot/ranking")
  return {name: summary.get(name) for name in names} | {"worked": worked}


def _decode(config: ConfigDict, branches: int, folder: Path, seed: int) -> Figures:
  evaluate(changed(config, {"cot_decoding.branches": branches}), Workdir(folder), None)
  return _results(folder)


def main(folder: Path, split: str = "test") -> None:
  trained = arms(folder, split)
  start = {
    name: functools.partial(_decode, trained["dpo"], branches)
    for name, branches in {"greedy": 1, "cot_decoding": BRANCHES}.items()
  }
  # Nothing in these two is random, so they have one seed.
  print(rl_lm.sweep("grpo", folder / split / "start", start, [0]).table())
  print(rl_lm.sweep("grpo", folder / split / "trained", trained, _SEEDS[split], _results).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
