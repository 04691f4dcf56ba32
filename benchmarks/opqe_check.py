"""Runs OPQE and query rewriting for three steps on SmolLM2-135M-Instruct and a real collection.

  python -m benchmarks.opqe_check COLLECTION FOLDER [RUN ...]

COLLECTION is a folder such as Cranfield's, and a RUN is such as opqe_bm25 or query_rewriting_dense.
This shows that each method's mechanism works on a real model and retriever, and measures the
untrained methods. It says nothing about what RL learns.
"""

import json
import sys
from pathlib import Path

import rl_lm
from rl_lm.config import changed

RETRIEVERS = {"bm25": "bm25", "dense": "sentence-transformers/all-MiniLM-L6-v2"}
RUNS = {f"{c}_{r}": (c, r) for r in RETRIEVERS for c in ("opqe", "query_rewriting")}
_SHOWN = ("step", "reward", "reward/base_ndcg@10", "reward/repeat_rate", "flat_groups", "grad_norm")


def main(collection: str, folder: Path, names: list[str]) -> None:
  small = {
    "data": {"train": f"collection:{collection}@train", "eval": f"collection:{collection}@test"},
    "retrieval.cache": str(folder / "vectors"),
    "rollout": {"prompts_per_step": 8, "max_new_tokens": 32},
    "rl": {"steps": 3, "minibatches": 1, "epochs": 1, "microbatch_tokens": 256},
    "optimizer": {"learning_rate": 1e-5, "measure_spectrum_every": 0},
    "checkpoint.every": 0,
  }
  for name in names or RUNS:
    config, retriever = RUNS[name]
    keys = small | {"retrieval.retriever": RETRIEVERS[retriever]}
    rl_lm.train(changed(rl_lm.load_config(config), keys), folder / name)
    for line in map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines()):
      print(name, {key: line[key] for key in _SHOWN})
      if not (line["grad_norm"] > 0 and line["reward"] != line["reward/base_ndcg@10"]):
        sys.exit("That step had no gradient, or its responses changed no ranking.")


if __name__ == "__main__":
  main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
