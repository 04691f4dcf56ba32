"""A task with ten right answers to each prompt, and a small base model with rare tokens.

A prompt such as `38175=` has five digits, and any three of them in rising order are right, such as
`137`. The base model was shown sorted digits a third of the time. It favours the prompt's first
digits, and one character in ten was a slip, drawn from a long tail of digits and letters.

A response opens with three letters that the reward ignores, as it would most words of a real one.
They too have a long tail.
"""

import itertools
import random
import statistics
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures

_SPLITS = {"validation": slice(128), "test": slice(128, 256), "train": slice(256, None)}
_SLIPS = string.digits + string.ascii_lowercase
SAMPLES = 16
# Entropy is read from training, so other prompts alone would not keep the test apart from tuning.
SEEDS = {"validation": (0,), "test": (1, 2, 3, 4, 5)}


def rises(completions: Sequence[str], question: Sequence[str], **_: Any) -> list[float]:
  """The reward."""
  return [
    float(text[-3:] in map("".join, itertools.combinations(sorted(prompt[:-1]), 3)))
    for text, prompt in zip(completions, question, strict=True)
  ]


def _write_data(folder: Path, seed: int) -> Figures:
  draws = random.Random(seed)
  numbers = ["".join(digits) for digits in itertools.permutations("123456789", 5)]
  draws.shuffle(numbers)

  def shown(number: str) -> str:
    picked: list[str] = []
    while len(picked) < 3:
      picked = list(dict.fromkeys([*picked, *draws.choices(number, _zipf(5))]))
    digits = sorted(picked) if draws.random() < 1 / 3 else picked
    slips = draws.choices(_SLIPS, _zipf(len(_SLIPS)), k=3)
    answer = [s if draws.random() < 0.1 else d for d, s in zip(digits, slips, strict=True)]
    return "".join(draws.choices(string.ascii_lowercase, _zipf(26, 2), k=3) + answer)

  for split, part in _SPLITS.items():
    rows = ({"question": f"{number}=", "answer": shown(number)} for number in numbers[part])
    write_rows(folder / f"{split}.jsonl", rows)
  return {}


def _zipf(count: int, power: int = 1) -> list[float]:
  return [rank**-power for rank in range(1, count + 1)]


def on_task(name: str, folder: Path, split: str, changes: Mapping[str, Any]) -> ConfigDict:
  """Returns the named config for this task, from the base model, which is trained in `folder`."""
  # As a trial, so that of several processes only one writes.
  data = rl_lm.sweep("grpo", folder / "data", {"rows": _write_data}, [0]).folders["rows"][0]
  task = {
    "data.train": str(data / "train.jsonl"),
    "reward": {"name": f"{__name__}:rises", "timeout": 0.0},
    "rollout": {"max_new_tokens": 8, "max_rows": 256},
    "rl.microbatch_tokens": 256,
    "optimizer.measure_spectrum_every": 0,
    "checkpoint.every": 0,
    "log.groups": 0,
  }
  training = {
    "model.name": "scratch",
    "supervised": {"steps": 600, "batch_size": 48},
    "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
    "rl.steps": 0,
  }
  base = rl_lm.sweep("grpo", folder / "base", {"base": task | training}, [0]).folders["base"][0]
  testing = {
    "model.name": str(base / "hf"),
    "data.eval": str(data / f"{split}.jsonl"),
    "eval": {"samples": SAMPLES, "pass_at": (4, SAMPLES)},
  }
  return changed(changed(rl_lm.load_config(name), task | testing), changes)


def held_out(run: Path) -> dict[str, float]:
  """Returns a run's accuracy, pass@k, and distinct right answers among each prompt's samples."""
  results, steps = read_json(run / "eval.json"), read_json(run / "config.json")["rl"]["steps"]
  (groups,) = read_json(run / f"evaluations/test-{steps}.json")["samples"].values()
  distinct = [len({s["completion"][-3:] for s in group if s["reward"]}) for group in groups]
  return {
    "accuracy before": results["before"]["correct"],
    "accuracy": results["after"]["correct"],
    **{name: results["after"][name] for name in ("pass@4", f"pass@{SAMPLES}")},
    "distinct": statistics.fmean(distinct),
  }
