"""PRPO against GRPO on column orders that training never used, with boosted trees beside them.

  python -m benchmarks.studies.prpo FOLDER CAR.csv [validation]

The table is UCI's Car Evaluation, with a header. The question is whether a car is at least
acceptable, and the unacceptable ones are sampled down to half of the rows. The model reads bytes,
so names and values are cut to their first letters: `BvMhD2PmLsSl=`. All arms start from one model
that was shown the file's order, and each samples 20 responses to a row.
"""

import csv
import functools
import random
import statistics
import sys
from pathlib import Path
from typing import Any

import rl_lm
from rl_lm.checkpoints.files import read_json, write_bytes
from rl_lm.config import changed
from rl_lm.data.files import read_file
from rl_lm.data.splits import split_of_row
from rl_lm.evaluation.studies import Figures, read_metric
from rl_lm.extras import library

SEEDS = {"validation": (0,), "test": (1, 2, 3, 4)}
SHARED: dict[str, Any] = {
  "table": {"clause": "{name}{value}", "question": "="},
  "rollout": {"prompts_per_step": 16, "max_new_tokens": 2, "max_rows": 320},
  # An answer is one token, so without the bonus the policy soon gives every row the same one.
  "objective": {"kl_coefficient": 0.0, "entropy_coefficient": 0.2},
  "rl": {"steps": 150, "microbatch_tokens": 256},
  "optimizer": {"learning_rate": 4e-4, "decay": "cosine", "measure_spectrum_every": 0},
  "checkpoint.every": 0,
  "log.groups": 0,
}
_BASE = {
  "model.name": "scratch",
  "data.eval": "",
  "supervised": {"steps": 30, "batch_size": 32},
  "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
  "rl.steps": 0,
}
_GRPO = {"advantage.name": "grpo", "rollout.group_size": 20}
ARMS: dict[str, dict[str, Any]] = {
  "grpo_fixed": _GRPO | {"rollout.collector": ""},
  "grpo_shuffled": _GRPO | {"column_orders.count": 1},
  "prpo": {},
}
_NAMES = ("correct", "agreement", "correct_in_file_order")


def write_initials(source: Path, folder: Path, seed: int) -> Figures:
  header, *rows = csv.reader(source.read_text().splitlines())
  coded = [[*(x[0] for x in row[:-1]), "n" if row[-1].startswith("unacc") else "y"] for row in rows]
  good, bad = ([row for row in coded if row[-1] == label] for label in "yn")
  names = [name[0].upper() for name in header]
  lines = [names, *good, *random.Random(seed).sample(bad, len(good))]
  assert len(set(names)) == len(names) and len(set(map(tuple, coded))) == len(rows)
  write_bytes(folder / "car.csv", "".join(f"{','.join(line)}\n" for line in lines).encode())
  return {}


def reference(model: str, table: Path, split: str, folder: Path, seed: int) -> Figures:
  """Fits one of scikit-learn's classifiers, at its defaults, to the same training rows."""
  library("sklearn", "studies")
  from sklearn import dummy, ensemble, pipeline, preprocessing

  rows = [row.fields for row in read_file(str(table))]
  train, held_out = (
    [[*row.values()] for row in rows if split_of_row(row) == part] for part in ("train", split)
  )
  classifier = pipeline.make_pipeline(
    preprocessing.OneHotEncoder(sparse_output=False),
    ensemble.HistGradientBoostingClassifier() if model == "trees" else dummy.DummyClassifier(),
  ).fit([row[:-1] for row in train], [row[-1] for row in train])
  return {"correct": classifier.score([r[:-1] for r in held_out], [r[-1] for r in held_out])}


def figures(run: Path) -> Figures:
  results, pooled = read_json(run / "eval.json"), read_metric(run, "orders/only_pooled")
  return {
    **{name: results["after"][name] for name in _NAMES},
    **{f"{name} before": results["before"][name] for name in _NAMES},
    "only pooled": statistics.fmean(pooled.values()) if pooled else None,
  }


def main(folder: Path, source: Path, split: str = "test") -> None:
  # As a trial, so that of several processes only one writes.
  rows = {"rows": functools.partial(write_initials, source)}
  table = rl_lm.sweep("prpo", folder / "data", rows, [0]).folders["rows"][0] / "car.csv"
  data = {"data.train": f"{table}@train", "data.eval": f"{table}@{split}"}
  config = changed(rl_lm.load_config("prpo"), SHARED | data)
  base = rl_lm.sweep(config, folder / "base", {"base": _BASE}, [0]).folders["base"][0]
  config = changed(config, {"model.name": str(base / "hf")})
  others = {
    name: functools.partial(reference, name, table, split) for name in ("trees", "majority")
  }
  print(rl_lm.sweep(config, folder / split, others | ARMS, SEEDS[split], figures).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
