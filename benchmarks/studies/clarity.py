"""CLARity against outcome-only RL, on questions that ask which numbers exceed another.

  python -m benchmarks.studies.clarity FOLDER [validation]

`37<` with the options 52, 14, 80 and 29 has the answer {A, C}. No stem is in two splits. The base
model was also shown questions made of statements, such as `37<52`. In what it was shown, verdicts
are often wrong or missing, and answers have slips of their own, so the two often disagree.
"""

import random
import sys
from pathlib import Path
from typing import Any

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.data.splits import SPLITS, split_of
from rl_lm.evaluation.studies import Figures, read_metric

LETTERS = "ABCD"
ASK_TRUE, ASK_FALSE = "True?", "False?"
_ROWS = {"train": 256, "validation": 128, "test": 256}
_NUMBERS = range(10, 100)
_STEMS = {split: [n for n in _NUMBERS if split_of(f"{n}<") == split] for split in SPLITS}
SEEDS = {"validation": (0,), "test": (1, 2, 3)}
_SMALL = {
  "data.instruction": "",
  "judge.model": "rule",
  "clarity": {"refine_steps": 4, "rank_samples": 2, "statement": "{stem}{option}"},
  "clarity.ask_true": ASK_TRUE,
  "clarity.ask_false": ASK_FALSE,
  "rollout": {"prompts_per_step": 16, "max_new_tokens": 80, "max_rows": 96},
  "rl.microbatch_tokens": 512,
  "optimizer": {"learning_rate": 5e-4, "measure_spectrum_every": 0},
  "eval.samples": 2,
  "checkpoint.every": 0,
  "log.groups": 0,
}
# No arm samples more than 26 batches. Ranking the questions costs under 6, and refining at most 4.
ARMS: dict[str, dict[str, Any]] = {
  "outcome_only": {
    "reward.name": "choice_set",
    "clarity": {"refine_steps": 0, "reformulate": 0.0},
    "rl.steps": 26,
  },
  "clarity": {"rl.steps": 16},
  "no_reformulation": {"clarity.reformulate": 0.0, "rl.steps": 22},
}


def _question(split: str, draws: random.Random) -> dict[str, Any]:
  stem, options = draws.choice(_STEMS[split]), draws.sample(_NUMBERS, len(LETTERS))
  answer = [letter for letter, n in zip(LETTERS, options, strict=True) if stem < n]
  return {"question": f"{stem}<", "options": options, "answer": answer}


def _demonstration(draws: random.Random) -> dict[str, str]:
  stems, options = draws.choices(_STEMS["train"], k=4), draws.sample(_NUMBERS, 4)
  asked = draws.choice([ASK_TRUE, ASK_FALSE, "", ""])
  pairs = list(zip(stems if asked else stems[:1] * 4, options, strict=True))
  listed = "".join(
    f"\n{letter}. {f'{a}<' if asked else ''}{b}"
    for letter, (a, b) in zip(LETTERS, pairs, strict=True)
  )
  verdicts, own = (
    [(a < b) ^ (asked == ASK_FALSE) ^ (draws.random() < slips) for a, b in pairs]
    for slips in (0.2, 0.05)
  )
  lines = [f"{x}. {'yes' if v else 'no'}\n" for x, v in zip(LETTERS, verdicts, strict=True)]
  if draws.random() < 0.15:
    lines.pop()
  chosen = ", ".join(x for x, v in zip(LETTERS, own, strict=True) if v)
  return {
    "question": f"{asked or f'{stems[0]}<'}{listed}",
    "answer": f"<think>\n{''.join(lines)}</think><answer>{{{chosen}}}</answer>",
  }


def _write_data(folder: Path, seed: int) -> Figures:
  draws = random.Random(seed)
  for split, count in _ROWS.items():
    write_rows(folder / f"{split}.jsonl", (_question(split, draws) for _ in range(count)))
  write_rows(folder / "shown.jsonl", (_demonstration(draws) for _ in range(16_000)))
  return {}


def figures(run: Path) -> Figures:
  results, config = read_json(run / "eval.json"), rl_lm.load_config(run / "config.json")
  names = ("correct", "consistency", "correct_and_consistent")
  refined = len(read_metric(run / "refine", "reward")) if config.clarity.refine_steps else 0
  ranked = _ROWS["train"] * config.clarity.rank_samples * bool(config.clarity.reformulate)
  batch = config.rollout.prompts_per_step * config.rollout.group_size
  return {
    **{f"{name} before": results["before"][name] for name in names},
    **{name: results["after"][name] for name in (*names, "structured")},
    "refine steps": refined,
    "responses": ranked + batch * (refined + config.rl.steps),
  }


def main(folder: Path, split: str = "test") -> None:
  data = rl_lm.sweep("grpo", folder / "data", {"rows": _write_data}, [0]).folders["rows"][0]
  training = {
    "model.name": "scratch",
    "data.train": str(data / "shown.jsonl"),
    "reward.name": "none",
    "supervised": {"steps": 600, "batch_size": 20},
    "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
    "rl": {"steps": 0, "microbatch_tokens": 256},
    "optimizer.measure_spectrum_every": 0,
    "checkpoint.every": 0,
  }
  base = rl_lm.sweep("grpo", folder / "base", {"base": training}, [0]).folders["base"][0]
  task = {
    "model.name": str(base / "hf"),
    "data.train": str(data / "train.jsonl"),
    "data.eval": str(data / f"{split}.jsonl"),
  }
  config = changed(rl_lm.load_config("clarity"), _SMALL | task)
  print(rl_lm.sweep(config, folder / split, ARMS, SEEDS[split], figures).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
