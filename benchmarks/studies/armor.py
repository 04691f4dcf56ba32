"""ARMOR and its parts against DAPO, as second stages on a task with ten right answers.

  python -m benchmarks.studies.armor FOLDER [validation]

All arms start from one DAPO run's model, and take the same number of steps on groups of one size.
"""

import functools
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.rising_digits import SAMPLES, SEEDS, held_out, on_task
from rl_lm.commands import models
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures, read_metric
from rl_lm.rollout.collector import GroupCollector
from rl_lm.types import Example

DAPO = {
  "rollout": {"prompts_per_step": 16, "group_size": 8},
  "optimizer.learning_rate": 5e-4,
  "dynamic_sampling.rounds": 6,
}
_ANCHORS = {"rollout.collector": "anchors, dynamic_sampling"}
_MIXED = {"objective.ratio": "mixed_ratio", "mixed_ratio.alpha": 7 / 8}
_RESETS = {"rl.hooks": ("reset_reference",), "reset_reference.every": 10}
ARMS: dict[str, dict[str, Any]] = {
  "dapo": {},
  "dapo_kl": {"objective.kl_coefficient": 0.1},
  "anchors": _ANCHORS,
  "mixed_ratio": _MIXED,
  "armor": _ANCHORS | _MIXED,
  "armor_resets": _ANCHORS | _MIXED | _RESETS,
}


class ForwardKl:
  """KL(first stage || policy) of a response, from the first stage's answers to held-out prompts."""

  def __init__(self, config: ConfigDict) -> None:
    self._config = config
    _, self._run, encode = models.open_model(config, None)
    self._run.params["policy"] = models.initial_params(config, self._run)
    rows = map(json.loads, Path(config.data.eval).read_text().splitlines())
    examples = [Example(row["question"], row["question"]) for row in rows]
    sampling = models.training_sampling(config, encode.tokenizer)
    groups = GroupCollector(encode, sampling, SAMPLES, None)(examples, self._run)
    self._episodes = [episode for group in groups for episode in group]
    self._own = self._mean_logprob()

  def __call__(self, workdir: Path) -> float:
    trained = changed(self._config, {"model.name": str(workdir / "hf")})
    self._run.params["policy"] = models.initial_params(trained, self._run)
    return self._own - self._mean_logprob()

  def _mean_logprob(self) -> float:
    return float(np.mean([x.sum() for x in self._run.logprobs(self._episodes)]))


def figures(kl: ForwardKl, run: Path) -> Figures:
  rounds, own, candidates = (
    read_metric(run, name)
    for name in ("sampling/rounds", "sampling/tokens", "anchors/tokens_per_prompt")
  )
  prompts = rl_lm.load_config(run / "config.json").rollout.prompts_per_step
  tokens = sum(own.values()) + sum(x * rounds[step] * prompts for step, x in candidates.items())
  return held_out(run) | {
    "KL": kl(run),
    "thousand tokens": tokens / 1000,
    "keep rate": statistics.fmean(read_metric(run, "sampling/keep_rate").values()),
    "filled": statistics.fmean(read_metric(run, "sampling/filled").values()),
  }


def main(folder: Path, split: str = "test") -> None:
  config = on_task("dapo", folder, split, DAPO)
  first = rl_lm.sweep(config, folder / split / "first", {"first": {"rl.steps": 8}}, [0], held_out)
  print(first.table())
  config = changed(config, {"model.name": str(first.folders["first"][0] / "hf"), "rl.steps": 30})
  measure = functools.partial(figures, ForwardKl(config))
  print(rl_lm.sweep(config, folder / split / "second", ARMS, SEEDS[split][:3], measure).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
