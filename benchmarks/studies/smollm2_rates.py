"""The rates of AdamW and ISO-AdamW on SmolLM2-135M, with one seed. It writes about 20 GB.

  python -m benchmarks.studies.smollm2_rates FOLDER

The task is to name the middle one of three words. No prompt comes twice, so a step's reward is a
score on prompts that the model has not seen.
"""

import statistics
import sys
from pathlib import Path

import rl_lm
from benchmarks.merge_smollm2 import write_data
from rl_lm.evaluation.studies import Figures, read_metric

RATES = {"adamw": (3e-6, 1e-5, 3e-5, 1e-4, 3e-4), "iso_adamw": (1e-6, 3e-6, 1e-5)}


def figures(run: Path) -> Figures:
  rewards = list(read_metric(run, "reward").values())
  return {"mean reward": statistics.fmean(rewards), "last three": statistics.fmean(rewards[-3:])}


def main(folder: Path) -> None:
  data = folder / "words-train.jsonl"
  if not data.exists():
    write_data(folder, "words")
  config = rl_lm.load_config("grpo")
  config.data.update(train=str(data), chat=False)
  config.reward.name = "benchmarks.merge_smollm2:first_word"
  config.rollout.update(prompts_per_step=12, max_rows=96, max_new_tokens=2)
  config.rl.update(steps=12, microbatch_tokens=256)
  config.optimizer.measure_spectrum_every = 0
  arms = {
    f"{name}@{rate:g}": {"optimizer.name": name, "optimizer.learning_rate": rate}
    for name, rates in RATES.items()
    for rate in rates
  }
  print(rl_lm.sweep(config, folder, arms, [0], figures).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]))
