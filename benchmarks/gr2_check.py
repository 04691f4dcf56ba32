"""Runs every stage of `gr2` in small on SmolLM2-135M-Instruct, and prints what each logged.

  python -m benchmarks.gr2_check ITEMS TRAIN TEST FOLDER [FILTER]

The semantic IDs and the retriever are the config's own, on all the data. The model's stages are cut
to what a CPU can do, so they show that the parts work, and little of what the method learns.
With the filter `incoming_rank>1` they see only the lists that need another order.
"""

import json
import sys
from pathlib import Path

from ml_collections import ConfigDict

import rl_lm
from rl_lm.checkpoints.files import read_json
from rl_lm.commands.datasets import read_source
from rl_lm.config import changed

_SMALL = {
  "ranked_lists": {"candidates": 5, "history": 2, "title_characters": 24},
  "data.system_prompt": "You recommend.",  # The template's own is longer.
  "gr2": {"mid_steps": 8, "traces": 14, "targeted_share": 0.3, "tries": 2, "reason_tokens": 8},
  "supervised": {"steps": 18, "batch_size": 2},
  "supervised.optimizer": {"learning_rate": 3e-4, "warmup_steps": 2},
  "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 64, "max_rows": 16},
  "dynamic_sampling.rounds": 2,
  "rl": {"steps": 3, "minibatches": 1, "microbatch_tokens": 384},
  "optimizer": {"learning_rate": 1e-5, "measure_spectrum_every": 0},
  "eval.max_examples": 16,
  "checkpoint.keep": 1,
}
_LOGGED = ("step", "nll", "reward", "grad_norm", "sampling/keep_rate", "outcome/malformed")


def print_retrieval(config: ConfigDict) -> None:
  ranks = [e.fields["incoming_rank"] for e in read_source(config, config.data.eval, "test", None)]
  print(f"The retriever ranks {len(ranks)} test targets:", [ranks.count(n) for n in range(1, 11)])


def main(items: str, train: str, test: str, folder: str, only: str = "") -> None:
  sources = {"ranked_lists.catalog": items, "data": {"train": train, "eval": test}}
  print_retrieval(config := changed(rl_lm.load_config("gr2"), sources))
  rl_lm.train(changed(config, _SMALL | {"data.filter": only}), workdir := Path(folder))
  print(read_json(workdir / "semantic_ids.json")["figures"])
  print(read_json(workdir / "traces/summary.json"))
  for stage in ("mid_training", "supervised", ""):
    for line in map(json.loads, (workdir / stage / "metrics.jsonl").read_text().splitlines()):
      print(stage, {key: value for key, value in line.items() if key.startswith(_LOGGED)})


if __name__ == "__main__":
  main(*sys.argv[1:])
