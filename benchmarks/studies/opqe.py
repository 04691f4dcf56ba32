"""The bare query, prompted expansion, RL rewriting and OPQE, from one backbone and under BM25.

  python -m benchmarks.studies.opqe FOLDER [validation]

The task is `synonyms`. A seed's backbone is briefly shown both jobs: after `=` a relevant document,
and after `?` the query in other words. Both RL arms then get the same PPO steps and token limit. On
the validation split it tries each learning rate. On the test split each arm has the one that gave
the best mean nDCG over the three budgets.
"""

import functools
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rl_lm
from rl_lm.checkpoints.files import read_json, write_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures
from rl_lm.tasks import generate
from rl_lm.tasks.synonyms import SYNONYMS

SEEDS = {"validation": (0,), "test": (1, 2, 3, 4)}
BUDGETS = (3, 10, 30)
MEASURES = ("ndcg@10", "recall@10")
RATES = (1e-4, 3e-4, 1e-3)
BEST_RATES = {"opqe": 3e-4, "query_rewriting": 3e-4}
MARKS = {"query_rewriting": "?", "opqe": "="}
_QUIET = {"optimizer.measure_spectrum_every": 0, "checkpoint.every": 0, "log.groups": 0}
BACKBONE: dict[str, Any] = {
  "model.name": "scratch",
  "supervised": {"steps": 150, "batch_size": 32},
  "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
  "rl": {"steps": 0, "microbatch_tokens": 256},
}
RL: dict[str, Any] = {
  "data.train": "task:synonyms",
  "data.task": {"train_examples": 4000, "eval_examples": 512},
  "retrieval": {"language": "", "report": ", ".join(MEASURES)},
  "rollout": {"prompts_per_step": 64, "max_new_tokens": 8},
  "rl": {"minibatches": 1, "epochs": 1, "microbatch_tokens": 256},
  "value_head.learning_rate": 3e-3,
}


def train_backbone(folder: Path, seed: int) -> Figures:
  rng, rows = random.Random(seed), []
  meanings = {synonym: word for word, synonym in SYNONYMS.items()}
  for example in generate("synonyms", "train", 4000):
    words = [meanings.get(word, word) for word in str(example.prompt).split()]
    reworded = " ".join(rng.choice([word, SYNONYMS[word]]) for word in words)
    for name, answer in (("opqe", example.answer), ("query_rewriting", reworded)):
      rows.append({"prompt": f"{example.prompt}\n\n{MARKS[name]}", "answer": answer})
  write_json(shown := folder / "shown.json", rows)
  keys = {"seed": seed, "data.train": str(shown), "reward.name": "none"}
  rl_lm.train(changed(rl_lm.load_config("grpo"), BACKBONE | _QUIET | keys), folder / "run")
  return {}


def evaluations(name: str, rate: float, root: Path, split: str, seed: int) -> dict[int, Any]:
  """Returns one RL run's results by step. Several rows of the table read them."""
  workdir = root / "runs" / split / f"{name}_{rate}_{seed}"
  keys = {
    "seed": seed,
    "model.name": str(root / f"models/backbone/seed_{seed}/run/hf"),
    "data": {"eval": f"task:synonyms/{split}", "instruction": MARKS[name]},
    "optimizer.learning_rate": rate,
  }
  config = changed(rl_lm.load_config(name), RL | _QUIET | keys)
  found: dict[int, Any] = {}
  for steps in BUDGETS:
    if not (saved := workdir.with_name(f"{workdir.name}_{steps}.json")).exists():
      write_json(saved, rl_lm.train(changed(config, {"rl.steps": steps}), workdir))
    found |= {0: read_json(saved)["before"], steps: read_json(saved)["after"]}
  return found


def untrained(
  run: Callable[[int], dict[int, Any]], prefix: str, folder: Path, seed: int
) -> Figures:
  results = run(seed)[0]
  return {name: results[prefix + name] for name in MEASURES}


def trained(run: Callable[[int], dict[int, Any]], folder: Path, seed: int) -> Figures:
  *earlier, (_, last) = run(seed).items()
  return {
    **{name: last[name] for name in (*MEASURES, "repeat_rate")},
    **{f"ndcg@10 at step {step}": results["ndcg@10"] for step, results in earlier},
  }


def main(root: Path, split: str = "test") -> None:
  rl_lm.sweep("opqe", root / "models", {"backbone": train_backbone}, SEEDS[split])
  rows: dict[str, Any] = {}
  for name, best in BEST_RATES.items():
    for rate in RATES if split == "validation" else [best]:
      run = functools.partial(evaluations, name, rate, root, split)
      if not rows:
        rows["bare query"] = functools.partial(untrained, run, "base_")
        rows["prompted expansion"] = functools.partial(untrained, run, "")
      rows[f"{name} at {rate}"] = functools.partial(trained, run)
  print(rl_lm.sweep("opqe", root / split, rows, SEEDS[split]).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
