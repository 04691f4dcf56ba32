"""Runs Homura for a few steps on SmolLM2-135M-Instruct and Tatoeba's Spanish and English.

  python -m benchmarks.homura_check tatoeba.spa-eng.spa tatoeba.spa-eng.eng FOLDER

The prompt, the counter, the encoder and the reward are the config's. A short warm start teaches the
JSON, and the untrained model is both judge and back-translator. This shows that the mechanism works
on a real model, and says nothing about what it learns.
"""

import collections
import json
import statistics
import sys
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

import rl_lm
from rl_lm.commands import datasets, resolve
from rl_lm.config import changed
from rl_lm.recipes.homura.build import build, write_splits
from rl_lm.types import Episode

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_meaning(config: ConfigDict) -> None:
  """Prints what the reward makes of the references, and of those of other lines."""
  reward = resolve.reward_of(config)
  examples = list(datasets.read_source(config, config.data.eval, "test", None)[:8])
  for name, shift in (("Own references", 0), ("Other lines' references", 1)):
    pairs = zip(examples, examples[shift:] + examples[:shift], strict=True)
    scores = reward([Episode.given(line, (), [], other.answer or "") for line, other in pairs])
    parts = {p: statistics.fmean(s.parts[p] for s in scores) for p in ("cosine", "adequate")}
    print(name, json.dumps(parts))


def count_signals(samples: Path) -> None:
  """Prints in how many groups each term tells some well-formed responses apart."""
  groups = collections.defaultdict(list)
  for sample in map(json.loads, samples.read_text().splitlines()):
    if "length" in sample["parts"]:
      groups[sample["step"], sample["example"]].append(sample["parts"])
  for term in ("length", "cosine", "adequate"):
    spreads = [np.ptp([parts[term] for parts in group]) for group in groups.values()]
    print(f"{term} varies by over 0.01 in {sum(x > 0.01 for x in spreads)} of {len(groups)} groups")


def main(spanish: str, english: str, folder: Path) -> None:
  rows, report = build(spanish, english, languages=("es", "en"), relative=True)
  print(report)
  write_splits([row for row in rows if len(row["source"]) <= 30], folder)
  keys = {
    "model.name": MODEL,
    "judge.model": MODEL,
    "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "test.jsonl")},
    "supervised": {"steps": 3, "batch_size": 4},
    "supervised.optimizer": {"learning_rate": 1e-4},
    "homura.back_translation_tokens": 16,
    "rollout": {"prompts_per_step": 2, "max_new_tokens": 24},
    "rl": {"steps": 3, "minibatches": 1, "microbatch_tokens": 256},
    "optimizer": {"learning_rate": 1e-5, "measure_spectrum_every": 0},
    "eval.max_examples": 4,
    "checkpoint.every": 0,
    "log.groups": 2,
  }
  config = changed(rl_lm.load_config("homura"), keys)
  rl_lm.train(config, folder / "run")
  print((folder / "run/metrics.jsonl").read_text())
  count_signals(folder / "run/samples.jsonl")
  test_meaning(config)


if __name__ == "__main__":
  main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
