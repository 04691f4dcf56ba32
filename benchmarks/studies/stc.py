"""Stepwise Think-Critique against GRPO, from one warm start, on sums of four digits.

  python -m benchmarks.studies.stc FOLDER [validation]

The warm start is shown worked sums with slips, critiqued by an exact teacher. Every arm writes
critiques, has its answer graded outside them, and samples the same number of responses.
"""

import functools
import itertools
import json
import random
import sys
from pathlib import Path
from typing import Any

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.data.splits import SPLITS, split_of
from rl_lm.evaluation.studies import Figures
from rl_lm.recipes.stc.f1 import count_verdicts, f1_figures
from rl_lm.recipes.stc.markup import Markup, split_steps
from rl_lm.recipes.stc.sums import step_is_right, worked_sums

SEEDS = {"validation": (0,), "test": (1, 2, 3)}
ARMS: dict[str, dict[str, Any]] = {"grpo": {"advantage.name": "grpo"}, "stc": {}}
_TASK = {
  "rollout": {"prompts_per_step": 8, "max_new_tokens": 64, "max_rows": 256},
  "optimizer": {"learning_rate": 2e-4, "measure_spectrum_every": 0},
  "checkpoint.every": 0,
  "log.groups": 0,
}
_WARM_START = {
  "data.eval": "",
  "worked_sums.slips": 0.2,
  "stc": {"problems": 4096, "compact_share": 0.2},
  "supervised": {"steps": 900, "batch_size": 16},
  "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
  "rl.steps": 0,
}
_HELD_OUT = 512


def _write_data(folder: Path, seed: int) -> Figures:
  """Writes problems, and for held-out ones a worked solution with its first wrong step marked."""
  sums = list(itertools.product(range(10), repeat=4))
  random.Random(seed).shuffle(sums)
  for split in SPLITS:
    own = (terms for terms in sums if split_of(str(sorted(terms))) == split)
    rows = [{"prompt": "+".join(map(str, t)) + "=", "answer": str(sum(t))} for t in own]
    write_rows(folder / f"{split}.jsonl", rows if split == "train" else rows[:_HELD_OUT])
    if split != "train":
      write_rows(folder / f"{split}_labelled.jsonl", map(_labelled, rows[: _HELD_OUT // 2]))
  return {}


def _labelled(row: dict[str, str]) -> dict[str, Any]:
  steps = split_steps(worked_sums(row)["worked"])
  wrong = (place for place in range(len(steps)) if not step_is_right(row["prompt"], steps, place))
  return {"prompt": row["prompt"], "steps": steps, "mistake_index": next(wrong, None)}


def figures(markup: Markup, run: Path, when: str = "after") -> Figures:
  """Reads the results on the policy's own solutions, and on the given ones."""
  own, given = read_json(run / "eval.json")[when]["sets"].values()
  step = read_json(run / "config.json")["rl"]["steps"] if when == "after" else 0
  pairs = []
  for (sample,) in read_json(run / f"evaluations/test-{step}.json")["samples"]["own"]:
    steps = markup.steps(sample["completion"])
    texts = [step.text for step in steps]
    for place, found in enumerate(steps[:-1]):  # The last verdict is on the whole answer.
      pairs.append((int(step_is_right(sample["prompt"], texts, place)), found.verdict))
  answers = ("answer_f1", "right_answer_accuracy", "wrong_answer_accuracy", "critique_consistency")
  on_own = f1_figures("step", *count_verdicts(pairs))
  return {
    "pass@1": own["correct"],
    **{name: own[name] for name in (*answers, "critique_format")},
    **{f"own {name}": value for name, value in on_own.items()},
    **{f"given {name}": given[name] for name in on_own},
  }


def main(folder: Path, split: str = "test") -> None:
  data = rl_lm.sweep("grpo", folder / "data", {"rows": _write_data}, [0]).folders["rows"][0]
  config = changed(rl_lm.load_config("stc:tiny"), _TASK | {"data.train": f"{data}/train.jsonl"})
  warm = rl_lm.sweep(config, folder / "warm", {"warm": _WARM_START}, [0]).folders["warm"][0]
  second = {
    "model.name": str(warm / "hf"),
    "data.eval": f"own={data}/{split}.jsonl,given={data}/{split}_labelled.jsonl",
    "data.row_function": "labelled_steps",
    "supervised.steps": 0,
    "rl.steps": 40,
  }
  measure = functools.partial(figures, Markup.of(config))
  study = rl_lm.sweep(changed(config, second), folder / split, ARMS, SEEDS[split], measure)
  for run in study.folders["grpo"].values():
    print("The warm start:", json.dumps(measure(run, "before")))
  print(study.table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
