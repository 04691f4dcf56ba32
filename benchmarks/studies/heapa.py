"""HeaPA against uniform sampling, by held-out accuracy at equal numbers of generated tokens.

  python -m benchmarks.studies.heapa FOLDER [validation]

A prompt such as `3817c=` asks for its digits rotated by a number that the letter stands for. The
base model was shown the right number always for a third of the letters, 30% of the time for another
third, and never for the rest. Scripted lessons also taught it to write variants, which in RL it
does by itself. The teacher is a script that solves the task exactly, and its tokens are not
counted.
"""

import itertools
import random
import re
import statistics
import string
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures, read_metric
from rl_lm.rewards.judges import Reply
from rl_lm.types import Messages

_LETTERS = string.ascii_lowercase[:24]
# By the letter's third: the odds that the base is shown a number too high by 0, 1, 2 or 3.
_SLIPS = ((1, 0, 0, 0), (3, 5, 1, 1), (0, 1, 0, 0))
_SPLITS = {"validation": slice(192), "test": slice(192, 576), "train": slice(576, 672)}
_SEEDS = {"validation": (0,), "test": (1, 2, 3, 4, 5)}
_BUDGETS = (20_000, 40_000, 60_000)
ARMS: dict[str, dict[str, Any]] = {
  "uniform": {"rollout.source": "uniform"},
  "heaps": {"heapa.variants": 0},
  "heapa": {},
  "heapa_refills": {"heapa.refill_every": 4},
}


def _rotated(digits: str, letter: str, slip: int = 0) -> tuple[int, str]:
  by = (_LETTERS.index(letter) + slip) % 4
  return by, digits[by:] + digits[:by]


class ExactTeacher:
  def generate(self, prompts: Sequence[Messages], **_: Any) -> list[Reply]:
    pattern = rf"<problem>\n(\d{{4}})([{_LETTERS}])=\n</problem>"
    found = (re.search(pattern, prompt[0]["content"]) for prompt in prompts)
    return [Reply(f"Answer: {_rotated(m[1], m[2])[1]}" if m else "UNSOLVABLE") for m in found]


def _write_data(folder: Path, seed: int) -> Figures:
  draws = random.Random(seed)
  numbers = ["".join(digits) for digits in itertools.permutations("123456789", 4)]
  draws.shuffle(numbers)

  def shown(digits: str) -> dict[str, str]:
    letter = draws.choice(_LETTERS)
    (slip,) = draws.choices(range(4), _SLIPS[_LETTERS.index(letter) // 8])
    return {
      "question": f"{digits}{letter}=",
      "answer": "by {} {}".format(*_rotated(digits, letter, slip)),
    }

  for split, part in _SPLITS.items():
    pairs = zip(numbers[part], itertools.cycle(_LETTERS))
    rows = [{"question": f"{n}{x}=", "answer": _rotated(n, x)[1]} for n, x in pairs]
    write_rows(folder / f"{split}.jsonl", draws.sample(rows, len(rows)))
  write_rows(folder / "base.jsonl", map(shown, numbers[_SPLITS["train"].stop :] * 8))
  return {}


def figures(run: Path) -> Figures:
  """Reads the accuracy at each budget off the line between the two evaluations round it."""
  written = read_metric(run, "heapa/tokens")
  answered = read_metric(run, "completion_tokens")
  spent = np.cumsum([0, *(tokens + written.get(step, 0) for step, tokens in answered.items())])
  if spent[-1] < _BUDGETS[-1]:
    raise ValueError(f"{run} generated only {spent[-1]} tokens.")
  accuracy = read_metric(run, "eval/validation/correct")
  curve = spent[list(accuracy)], list(accuracy.values())
  within = [step for step in answered if spent[step] <= _BUDGETS[-1]]
  flat, accepted, drafts = (
    read_metric(run, name) for name in ("flat_groups", "heapa/accepted", "heapa/written")
  )
  return {
    **{f"accuracy at {tokens // 1000}k": np.interp(tokens, *curve) for tokens in _BUDGETS},
    "mixed groups": 1 - statistics.fmean(flat[step] for step in within),
    "tokens on variants": sum(written.values()) / spent[-1],
    "variants accepted": sum(accepted.values()) / sum(drafts.values()) if written else None,
  }


def main(folder: Path, split: str = "test") -> None:
  # As a trial, so that of several processes only one writes.
  data = rl_lm.sweep("grpo", folder / "data", {"rows": _write_data}, [0]).folders["rows"][0]
  task = {
    "reward": {"name": "benchmarks.studies.digit_tasks:ends_right", "timeout": 0.0},
    "rollout": {"prompts_per_step": 8, "group_size": 16, "max_new_tokens": 10, "max_rows": 128},
    "heapa": {"variant_prompt": "~{problem}", "variant_opening": "", "variant_tokens": 24},
    "teacher": {"model": "", "factory": "benchmarks.studies.heapa:ExactTeacher"},
    "optimizer": {"learning_rate": 3e-4, "measure_spectrum_every": 0},
    "rl.microbatch_tokens": 512,
    "checkpoint.every": 0,
    "log.groups": 0,
  }
  config = changed(rl_lm.load_config("heapa"), task)
  training = {
    "model.name": "scratch",
    "data.train": str(data / "base.jsonl"),
    "teach_variants.lessons": 0.25,
    "supervised": {"steps": 700, "batch_size": 48},
    "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
    "rl.steps": 0,
  }
  base = rl_lm.sweep(config, folder / "base", {"base": training}, [0]).folders["base"][0]
  config = changed(
    config, {"model.name": str(base / "hf"), "data.train": str(data / "train.jsonl")}
  )
  held_out = str(data / f"{split}.jsonl")
  untrained = {"base": {"data.eval": held_out, "rl.steps": 0}}
  print(rl_lm.sweep(config, folder / f"{split}_base", untrained, [0]).table())
  # The hook that validates gives the curve. Nothing is chosen by it.
  rl = {
    "data.validation": held_out,
    "eval.every": 4,
    "rl.steps": 48,
    "optimizer.learning_rate": 2e-4,
  }
  print(rl_lm.sweep(changed(config, rl), folder / split, ARMS, _SEEDS[split], figures).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
