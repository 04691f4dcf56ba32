"""EVOL-RL against TTRL, with and without its entropy bonus and higher clip.

  python -m benchmarks.studies.evol_rl FOLDER [validation]

A prompt such as `3815=` asks for the sum of four digits. A response adds them in any order, as in
`8+3=11+5=16+1=17`, so up to 24 are right. The base model was shown two faults: 40% of responses
stopped a digit early, and adding a 7 gave one too many 75% of the time. A vote can mend the
first, and tends to confirm the second. RL reads those prompts again, with no answers.
"""

import itertools
import random
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures, read_metric

SEEDS = {"validation": (0,), "test": (1, 2, 3, 4)}
_TASK = {
  "data.instruction": "",
  "reward": {"name": "binary", "checker": "benchmarks.studies.evol_rl:same_total", "timeout": 0.0},
  "rollout": {"max_new_tokens": 18, "max_rows": 256},
  "rl.microbatch_tokens": 384,
  "optimizer.measure_spectrum_every": 0,
  "checkpoint.every": 0,
  "log.groups": 0,
}
_BASE = {
  "model.name": "scratch",
  "supervised": {"steps": 600, "batch_size": 32},
  "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
  "rl.steps": 0,
}
_RL = {
  "rollout": {"prompts_per_step": 16, "group_size": 8},
  "rl": {"steps": 50, "minibatches": 4},
  "optimizer": {"learning_rate": 2e-4, "warmup_steps": 6},
  "eval": {"samples": 16, "pass_at": (4, 16), "temperature": 1.0, "top_p": 1.0},
}


def same_total(response: str, other: str) -> bool | None:
  """The checker. A response answers with what follows its last equals sign."""
  total = response.rpartition("=")[2]
  return total == other.rpartition("=")[2] if total.isdigit() else None


def _worked(digits: str, error: Callable[[str], int] = lambda digit: 0) -> str:
  terms = [int(digits[0]), *(int(digit) + error(digit) for digit in digits[1:])]
  totals = list(itertools.accumulate(terms))
  return digits[0] + "".join(f"+{d}={n}" for d, n in zip(digits[1:], totals[1:], strict=True))


def _write_data(folder: Path, seed: int) -> Figures:
  draws = random.Random(seed)
  # All orders of a prompt's digits share a split.
  sets = list(itertools.combinations_with_replacement("123456789", 4))
  draws.shuffle(sets)

  def faulty(digits: str) -> str:
    added = digits[:3] if draws.random() < 0.4 else digits
    return _worked(added, lambda digit: digit == "7" and draws.random() < 0.75)

  def rows(part: slice, each: int, work: Callable[[str], str] = _worked) -> list[dict[str, str]]:
    orders = [["".join(draws.sample(s, 4)) for _ in "qa"] for s in sets[part] * each]
    return [{"question": f"{asked}=", "answer": work(added)} for asked, added in orders]

  write_rows(folder / "validation.jsonl", rows(slice(64), 2))
  write_rows(folder / "test.jsonl", rows(slice(64, 192), 1))
  write_rows(folder / "base.jsonl", rows(slice(192, None), 64, faulty))
  unlabelled = ({"question": row["question"]} for row in rows(slice(192, None), 4))
  write_rows(folder / "unlabelled.jsonl", unlabelled)
  return {}


def arms(folder: Path, split: str) -> dict[str, ConfigDict]:
  """Returns each arm's config, from the base model, which is trained in `folder`."""
  # As a trial, so that of several processes only one writes.
  data = rl_lm.sweep("grpo", folder / "data", {"rows": _write_data}, [0]).folders["rows"][0]
  shown = _TASK | _BASE | {"data.train": str(data / "base.jsonl")}
  base = rl_lm.sweep("grpo", folder / "base", {"base": shown}, [0]).folders["base"][0]
  files: dict[str, Any] = {
    "model.name": str(base / "hf"),
    "data": {"train": str(data / "unlabelled.jsonl"), "eval": str(data / f"{split}.jsonl")},
  }
  ttrl, evol = (changed(rl_lm.load_config(n), _TASK | files) for n in ("ttrl", "evol_rl"))
  ttrl, evol = changed(ttrl, _RL), changed(evol, _RL)
  return {
    "ttrl": ttrl,
    "ttrl_entropy_clip": changed(ttrl, {"objective": evol.objective}),
    "evol_rl": changed(evol, {"evol_rl.embedder": "policy"}),
  }


def figures(run: Path) -> Figures:
  results, steps = read_json(run / "eval.json"), read_json(run / "config.json")["rl"]["steps"]
  (groups,) = read_json(run / f"evaluations/test-{steps}.json")["samples"].values()
  found: dict[str, float | None] = {}
  for when, suffix in (("before", " before"), ("after", "")):
    names = {"pass@1": "correct", "pass@4": "pass@4", "pass@16": "pass@16"}
    found |= {name + suffix: results[when][key] for name, key in names.items()}
  found["sound orders"] = statistics.fmean(map(_sound_orders, groups))
  found["entropy before"] = read_metric(run, "entropy")[1]
  for name in ("entropy", "vote/majority", "vote/valid", "vote/label_spread"):
    found[name] = statistics.fmean(list(read_metric(run, name).values())[-10:])
  return found


def _sound_orders(samples: list[dict[str, Any]]) -> int:
  """Counts the different responses that are right in every step, and not just in the total."""
  sound = {_worked("".join(order)) for order in itertools.permutations(samples[0]["prompt"][:4])}
  return len(sound & {sample["completion"] for sample in samples})


def main(folder: Path, split: str = "test") -> None:
  print(rl_lm.sweep("grpo", folder / split, arms(folder, split), SEEDS[split], figures).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
