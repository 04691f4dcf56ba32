"""TaoSR-AGRL against reward shaping alone, GRPO and DPO, at equal numbers of generated tokens.

  python -m benchmarks.studies.taosr_agrl FOLDER [validation]

The task is `task:relevance` with one more rule: a quarter of the items are marked `*`, and fit any
size. The base model was shown responses that ignore the mark, and in which each grade is a random
one with probability 0.15.
"""

import functools
import json
import math
import random
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm import tasks
from rl_lm.checkpoints.files import read_json, write_bytes
from rl_lm.config import changed
from rl_lm.evaluation.studies import Figures, read_metric

SEEDS = {"validation": (0,), "test": (1, 2, 3)}
_ROWS = {"train": 6000, "validation": 400, "test": 600}
# The paper's rule under short names, as the model reads bytes.
_RULES = "c,a,r\n1,*,1\n*,1,1\n2,2|3|4,2\n3|4,2,2\n3,3|4,3\n4,3,3\n4,4,4\n"
_PROMPTS, _GROUP, _STEPS = 16, 8, 60
_RESPONSE = "r: {}\nc: {}\na: {}\nr: {}"
_RESPONSE_TOKENS = len(_RESPONSE.format(*"1111")) + 1
RATE, DPO_RATE = 3e-4, 1e-4
_SHAPING = {"rollout.collector": "difficulty_filter"}
# On rewards of 0 and 1, the filter drops just the flat groups.
_GRPO = _SHAPING | {"advantage.name": "grpo", "rule_reward.outcome_only": True}


def _write_data(folder: Path, seed: int) -> Figures:
  draws = random.Random(seed)

  def slipped(r: str, c: str, a: str) -> str:
    grades = (draws.choice("1234") if draws.random() < 0.15 else grade for grade in (r, c, a, r))
    return _RESPONSE.format(*grades)

  write_bytes(folder / "rules.csv", _RULES.encode())
  for split, count in _ROWS.items():
    true, taught = [], []
    for example in tasks.generate("relevance", split, count):
      marked, (c, a) = draws.random() < 0.25, map(example.fields.get, ("category", "attribute"))
      row = {"prompt": f"{example.prompt}{'*' if marked else '.'}", "c": str(c), "a": str(a)}
      taught.append(row | {"response": slipped(str(example.answer), row["c"], row["a"])})
      new_rule = marked and example.answer != row["c"]  # The mark changes the answer.
      true.append(row | {"a": "4" if marked else row["a"], "level": "new" if new_rule else "old"})
    write_rows(folder / f"{split}.jsonl", true)
    if split == "train":
      write_rows(folder / "taught.jsonl", taught)
  return {}


def on_task(folder: Path, split: str) -> ConfigDict:
  """Returns the full method's config, from the base model, which is trained in `folder`."""
  data = rl_lm.sweep("grpo", folder / "data", {"rows": _write_data}, [0]).folders["rows"][0]
  task = {
    "data.train": str(data / "train.jsonl"),
    "graded_rows": {"rules": str(data / "rules.csv"), "instruct": False},
    "taosr_agrl": {"offline_samples": 0, "balance": 0.0},
    "rollout": {"prompts_per_step": _PROMPTS, "group_size": _GROUP, "max_rows": 128},
    "rollout.max_new_tokens": _RESPONSE_TOKENS + 2,
    "rl.microbatch_tokens": 256,
    "optimizer": {"learning_rate": RATE, "measure_spectrum_every": 0},
    "checkpoint.every": 0,
    "log.groups": 0,
  }
  config = changed(rl_lm.load_config("taosr_agrl"), task)
  teaching = {
    "model.name": "scratch",
    "data.train": str(data / "taught.jsonl"),
    "taosr_agrl.hinted_share": 0.5,
    "supervised": {"steps": 500, "batch_size": 32, "target_field": "response"},
    "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2, "decay": "cosine"},
    "rl.steps": 0,
  }
  base = rl_lm.sweep(config, folder / "base", {"base": teaching}, [0]).folders["base"][0]
  testing = {"model.name": str(base / "hf"), "data.eval": str(data / f"{split}.jsonl")}
  return changed(config, testing | {"supervised.steps": 0, "rl.steps": _STEPS})


def held_out(results: Mapping[str, Any]) -> dict[str, float]:
  return {
    "accuracy": results["accuracy"],
    "on the new rule": results["by_level"]["new"]["correct"],
    "on the rest": results["by_level"]["old"]["correct"],
    "macro F1": results["macro_f1"],
    "rule adherence": results["rule_adherence"],
  }


def rl_figures(run: Path) -> Figures:
  return held_out(read_json(run / "eval.json")["after"]) | {
    "groups kept": statistics.fmean(read_metric(run, "difficulty/keep_rate").values()),
    "thousand tokens": sum(read_metric(run, "completion_tokens").values()) / 1000,
  }


def evaluate(config: ConfigDict, folder: Path, changes: Mapping[str, Any]) -> dict[str, Any]:
  """Returns the summary and the samples."""
  rl_lm.train(changed(config, {"rl.steps": 0, **changes}), folder)
  return read_json(folder / "evaluations/test-0.json")


def base_model(config: ConfigDict, folder: Path, seed: int) -> Figures:
  return held_out(evaluate(config, folder / "test", {"seed": seed})["summary"])


def dpo(config: ConfigDict, rate: float, folder: Path, seed: int) -> Figures:
  """Spends the tokens on the base model's responses, and pairs right ones with wrong ones."""
  draws, rows = random.Random(seed), Path(config.data.train).read_text().splitlines()
  write_rows(
    folder / "asked.jsonl", map(json.loads, draws.sample(rows, config.rl.steps * _PROMPTS))
  )
  asking = {"seed": seed, "data.eval": str(folder / "asked.jsonl"), "eval.samples": _GROUP}
  (groups,) = evaluate(config, folder / "samples", asking)["samples"].values()
  pairs, tokens, mixed = [], 0, 0
  for group in groups:
    right = [s["completion"] for s in group if s["outcome"] == "correct"]
    wrong = [s["completion"] for s in group if s["outcome"] != "correct"]
    own = [dict(chosen=a, rejected=b) for a, b in zip(right, wrong, strict=False)]
    pairs += [{"prompt": group[0]["prompt"], **pair} for pair in own]
    tokens += sum(len(s["completion"].encode()) + (not s["truncated"]) for s in group)
    mixed += bool(own)
  write_rows(folder / "pairs.jsonl", pairs)
  training = {
    **{key: config[key] for key in ("model.name", "rl.steps", "rl.microbatch_tokens")},
    "seed": seed,
    "data.train": str(folder / "pairs.jsonl"),
    "rollout.max_new_tokens": config.rollout.max_new_tokens,
    "optimizer": {"learning_rate": rate, "measure_spectrum_every": 0},
    "checkpoint.every": 0,
  }
  rl_lm.train(changed(rl_lm.load_config("dpo"), training), folder / "dpo")
  tested = evaluate(config, folder / "test", {"seed": seed, "model.name": str(folder / "dpo/hf")})
  spent = {"groups kept": mixed / len(groups), "thousand tokens": tokens / 1000}
  return held_out(tested["summary"]) | spent


def main(folder: Path, split: str = "test") -> None:
  config, seeds = on_task(folder, split), SEEDS[split]
  arms: dict[str, Any] = {"base": functools.partial(base_model, config), "taosr_agrl": {}}
  full = rl_lm.sweep(config, folder / split, arms, seeds, rl_figures)
  # The others take more steps, to make up for the replays.
  tokens = 1000 * full.mean("taosr_agrl", "thousand tokens")
  longer = changed(config, {"rl.steps": math.ceil(tokens / (_PROMPTS * _GROUP * _RESPONSE_TOKENS))})
  arms |= {"shaping": changed(longer, _SHAPING), "grpo": changed(longer, _GRPO)}
  arms["dpo"] = functools.partial(dpo, longer, DPO_RATE)
  print(rl_lm.sweep(config, folder / split, arms, seeds, rl_figures).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
