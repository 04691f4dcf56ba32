"""The reward for strong Dafny specifications against that for verification alone.

  python -m benchmarks.studies.dafny FOLDER [validation]

The programs are the single methods of `task:dafny_chains`, and the real verifier grades every
response. A model that was shown only perfect specifications would try no others, and the rewards
could not differ. So in the warm start, which all trials share, a fifth of the clauses are left
out and a fifth are off by one.
"""

import random
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures
from rl_lm.recipes.dafny.clauses import Clause
from rl_lm.recipes.dafny.curation import DafnyPrograms
from rl_lm.recipes.dafny.forms import FORMS
from rl_lm.recipes.dafny.programs import read_program
from rl_lm.recipes.dafny.tokens import Token
from rl_lm.tasks import generate

SEEDS = {"validation": (0,), "test": (1, 2, 3)}
SHARED: dict[str, Any] = {
  "data.row_function": "benchmarks.studies.dafny:with_lapses",
  "data.task": {"levels": (1,), "train_examples": 2000, "eval_examples": 64},
  "supervised.steps": 0,
  "rollout": {"prompts_per_step": 8, "group_size": 6, "max_new_tokens": 120},
  "rl": {"steps": 6, "microbatch_tokens": 512},
  "optimizer": {"learning_rate": 3e-4, "measure_spectrum_every": 0},
  "eval": {"temperature": 1.0},
  "checkpoint.every": 0,
}
WARM_START: dict[str, Any] = {
  "model.name": "scratch",
  "supervised": {"steps": 340, "batch_size": 12},
  "supervised.target_field": "lapsed",
  "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
  "dafny.supervised_share": 1.0,
  "data": {"train": "task:dafny_chains", "eval": ""},
  "rl.steps": 0,
}
ARMS: dict[str, dict[str, Any]] = {
  "verification_only": {"specification": {"verification": 0.8, "strength": 0.0}},
  "with_strength": {},
}
_RL_PROGRAMS = 48
_stripped = DafnyPrograms(form="slots", worded=False, config=ConfigDict())


def with_lapses(row: dict[str, Any]) -> dict[str, Any]:
  """The row function. It verifies no reference, as these are right by construction."""
  program, draws = read_program(row["program"]), random.Random(row["program"])
  kept = [[c for clause in slot for c in _lapsed(clause, draws)] for slot in program.specification]
  made = _stripped(row)
  return made | {"lapsed": FORMS["slots"].answer(program, kept) or made["answer"]}


vars(with_lapses).update(writes_prompt=True)


def _lapsed(clause: Clause, draws: random.Random) -> list[Clause]:
  off_by_one = clause._replace(tokens=(*clause.tokens, Token("+"), Token("1")))
  return draws.choices([[clause], [], [off_by_one]], [3, 1, 1])[0]


def figures(run: Path) -> Figures:
  results = read_json(run / "eval.json")
  return {
    name + suffix: results[time][name]
    for time, suffix in (("after", ""), ("before", " before"))
    for name in ("valid", "verified", "strong")
  }


def main(folder: Path, split: str = "test") -> None:
  examples = generate("dafny_chains", "train", _RL_PROGRAMS, levels=[1])
  write_rows(path := folder / "train.jsonl", [{"program": e.fields["program"]} for e in examples])
  data = {"data.train": str(path), "data.eval": f"task:dafny_chains/{split}"}
  config = changed(rl_lm.load_config("dafny"), SHARED | data)
  warm = rl_lm.sweep(config, folder / "warm", {"warm": WARM_START}, [0], lambda run: {})
  config.model.name = str(warm.folders["warm"][0] / "hf")
  print(rl_lm.sweep(config, folder / split, ARMS, SEEDS[split], figures).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
