"""The trade-off between length and meaning: Homura against asking for the length in the prompt.

  python -m benchmarks.studies.homura FOLDER [validation]

The languages are those of `task:translation`, where meaning can be checked exactly. The
base model learns from translations whose prompts state their length, as in `AIEBC 8-9=`, so it can
be prompted. Every arm gets that prompt, with the budget of its band.
"""

import functools
import itertools
import random
import statistics
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures
from rl_lm.recipes.homura.budgets import budget_of
from rl_lm.tasks import generate
from rl_lm.tasks.translation import CONTENT, FILLERS

SEEDS = {"validation": (0,), "test": (1, 2, 3)}
LEVELS, HELD_OUT = (5, 6), 256
BANDS = (0.8, 0.9), (0.6, 0.7), (0.4, 0.5)
SHARED: dict[str, Any] = {
  "model.scratch": {"layers": 2, "width": 64},
  "data.task": {"levels": LEVELS, "train_examples": 1000, "eval_examples": HELD_OUT},
  "timed_lines": {"template": "{source} {fewest}-{most}=", "mean_length": 0.0},
  "supervised.steps": 0,
  "rollout": {"prompts_per_step": 8, "group_size": 8, "max_new_tokens": 20, "max_rows": 64},
  "rollout.stop_strings": (),
  "objective.kl_coefficient": 0.0,
  "rl": {"steps": 60, "microbatch_tokens": 256},
  "optimizer": {"learning_rate": 1e-4, "decay": "cosine"},
  "eval": {"samples": 1, "temperature": 0.0},
  "checkpoint.every": 0,
  "log.groups": 0,
}
BASE: dict[str, Any] = {
  "data.eval": "",
  "supervised": {"steps": 300, "batch_size": 32},
  "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
  "rl.steps": 0,
}
# As many further demonstrations as RL samples responses.
FURTHER = {"supervised.steps": 120, "supervised.optimizer": {"name": "muon", "learning_rate": 1e-3}}
ABLATIONS: dict[str, dict[str, Any]] = {
  "meaning_only": {"homura.length_weight": 0.0},
  "length_only": {"homura": {"similarity_weight": 0.0, "adequacy_weight": 0.0}},
}
_NAMES = ("ratio", "in_band", "adequate", "correct", "cosine")


def write_demonstrations(folder: Path, seed: int) -> Figures:
  """Each gets a budget of one or two counts, of which its length is one."""
  draws, rows = random.Random(seed), []
  for example in generate("translation", "train", 10_000, levels=LEVELS):
    length, (below, above) = len(example.answer or ""), draws.choice([(0, 0), (0, 1), (1, 0)])
    budget = {"min_syllables": length - below, "max_syllables": length + above}
    rows.append({**example.fields, **budget})
  write_rows(folder / "base.jsonl", rows)
  return {}


def possible(band: tuple[float, float], split: str, folder: Path, seed: int) -> Figures:
  """The share of the held-out lines that have an adequate translation within their budget."""

  def fits(source: str) -> bool:
    forms = itertools.product(*(CONTENT.get(sign) or (FILLERS[sign], "") for sign in source))
    allowed = budget_of(2 * len(source), 1, 1, band).whole_numbers
    return any(len("".join(words)) in allowed for words in forms)

  examples = generate("translation", split, HELD_OUT, levels=LEVELS)
  return {"correct": statistics.fmean(fits(str(example.prompt)) for example in examples)}


def trial(config: ConfigDict, folder: Path, seed: int) -> Figures:
  results = rl_lm.train(changed(config, {"seed": seed}), folder / "run")["after"]
  return {name: results[name] for name in _NAMES}


def further(training: ConfigDict, testing: ConfigDict, folder: Path, seed: int) -> Figures:
  """Prompting, after more of the base model's training."""
  rl_lm.train(changed(training, {"seed": seed}), folder / "model")
  return trial(changed(testing, {"model.name": str(folder / "model/hf")}), folder, seed)


def main(folder: Path, split: str = "test") -> None:
  config = changed(rl_lm.load_config("homura:tiny"), SHARED)
  # As a trial, so that of several processes only one writes.
  rows = rl_lm.sweep(config, folder / "data", {"rows": write_demonstrations}, [0]).folders["rows"]
  base = changed(config, BASE | {"data.train": str(rows[0] / "base.jsonl")})
  trained = rl_lm.sweep(base, folder / "base", {"base": {}}, [0]).folders["base"][0]
  start = {"model.name": str(trained / "hf")}
  config = changed(config, start | {"data.eval": f"task:translation/{split}"})
  # At a mean length of 1 no line is short, so the bands are as stated.
  banded = [changed(config, {"timed_lines": {"band": b, "mean_length": 1.0}}) for b in BANDS]
  prompted = [changed(own, {"rl.steps": 0}) for own in banded]

  once: dict[str, Any] = {}  # Nothing in these is random.
  arms: dict[str, Any] = {}
  for band, untrained, own in zip(BANDS, prompted, banded, strict=True):
    once[f"prompting_{band[1]}"] = functools.partial(trial, untrained)
    once[f"possible_{band[1]}"] = functools.partial(possible, band, split)
    arms[f"homura_{band[1]}"] = functools.partial(trial, own)
  for name, keys in ABLATIONS.items():
    arms[name] = functools.partial(trial, changed(banded[0], keys))
  arms["more_supervised"] = functools.partial(further, changed(base, start | FURTHER), prompted[0])
  print(rl_lm.sweep(config, folder / f"{split}_prompting", once, [0]).table())
  print(rl_lm.sweep(config, folder / split, arms, SEEDS[split]).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
