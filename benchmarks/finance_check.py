"""Runs `finance` for three steps on SmolLM2-135M-Instruct and six weeks of StockNet.

  python -m benchmarks.finance_check STOCKNET FOLDER

This shows that each paradigm works with a real model and real text. It says nothing about what
they learn, and a week's Sharpe ratio is noise.
"""

import json
import statistics
import sys
from pathlib import Path

import rl_lm
from rl_lm.checkpoints.files import read_json
from rl_lm.config import changed
from rl_lm.evaluation.studies import read_metric

STAGES = {name: f"fold_0_{name}" for name in ("prices", "words", "auxiliary", "feature")}


def main(stocknet: str, folder: Path) -> None:
  keys = {
    "market": {"stocknet": stocknet, "asset": "JPM", "start": "2015-03-02", "end": "2015-04-13"},
    "folds": {"count": 1, "train": 20, "validation": 2, "gap": 1},
    "supervised": {"steps": 20, "batch_size": 8},
    "supervised.optimizer": {"learning_rate": 1e-3, "warmup_steps": 0, "decay": "cosine"},
    "rollout": {"prompts_per_step": 2, "group_size": 8},
    "agent.rollout_steps": 16,
    "rl": {"steps": 3, "microbatch_tokens": 256},
    "checkpoint.every": 0,
  }
  results = rl_lm.train(changed(rl_lm.load_config("finance"), keys), folder)
  print("causality:", results["causality"])
  tones = read_json(folder / "tones.json")
  ranked = sorted(tones, key=tones.__getitem__)
  print(f"{len(tones)} tones, with a deviation of {statistics.stdev(tones.values()):.2f}")
  for text in (*ranked[:2], *ranked[-2:]):
    print(f"  {tones[text]:+.2f} {text}")
  for agent, stage in (STAGES | {"policy": ""}).items():
    for metric in ("grad_norm", "reward", "reward/unreadable", "flat_groups", "shaping"):
      if values := read_metric(folder / stage, metric):
        print(agent, metric, [round(value, 4) for value in values.values()])
    first = (folder / "audit" / "fold_0" / f"{agent}.jsonl").read_text().splitlines()[0]
    print(agent, {key: json.loads(first)[key] for key in ("version", "chances")})
    norms = read_metric(folder / stage, "grad_norm").values()
    assert norms and all(norms), f"A step of {agent} had no gradient."
  assert statistics.stdev(tones.values()) > 0.05, "The model gave every tweet the same tone."
  shaped, plain = (read_metric(folder / STAGES[a], "reward")[1] for a in ("auxiliary", "words"))
  assert shaped != plain, "The same first actions earned the same, so the advice paid nothing."


if __name__ == "__main__":
  main(sys.argv[1], Path(sys.argv[2]))
