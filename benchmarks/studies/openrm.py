"""OpenRM against the same judge without tools, and each judge's two uses.

  python -m benchmarks.studies.openrm FOLDER [validation]

The corpora and the teacher are those of `rl_lm/recipes/openrm/facts.py`. Half of the wrong answers
are no class at all, so a judge that never searches can be right on 75% of the held-out documents.
Half of the warm start's episodes search, which leaves it to RL whether to do so.
"""

import dataclasses
import random
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import rl_lm
from rl_lm.checkpoints.files import read_json, write_json
from rl_lm.checkpoints.warm_starts import copy_warm_start
from rl_lm.config import changed
from rl_lm.data.files import read_file
from rl_lm.evaluation.studies import Figures
from rl_lm.model.card import ModelCard
from rl_lm.model.decoder import Decoder
from rl_lm.model.weights import save_weights
from rl_lm.recipes.openrm.facts import CLASSES, NO_CLASS
from rl_lm.recipes.openrm.judge import SearchingJudge
from rl_lm.recipes.openrm.selection import rounds_won
from rl_lm.rollout.tools import written_call

SEEDS = {"validation": (100,), "test": (0, 1, 2)}
SHARED: dict[str, Any] = {
  "openrm": {"pairs": 1400, "held_out_pairs": 256, "unaided": 0.0, "searching": 0.5},
  "supervised": {"steps": 280, "batch_size": 16},
  "supervised.optimizer": {"name": "muon", "learning_rate": 1e-2},
  "rollout": {"prompts_per_step": 8, "group_size": 8, "max_rows": 64, "temperature": 1.0},
  "rollout.max_new_tokens": 32,
  "rl": {"steps": 30, "microbatch_tokens": 512},
  "optimizer": {"name": "muon", "learning_rate": 1e-3},
  "eval.samples": 1,
  "checkpoint.every": 0,
  "log.groups": 0,
}
ARMS: dict[str, dict[str, Any]] = {
  "no_tools": {"search.calls": 0},
  "no_bonus": {"verdict.tool_bonus": 0.0},
  "openrm": {},
}
_TAGS = ("<answer>", "</answer>")
_FLIPPED, _POOLS = 0.3, 64


def write_model(folder: Path, seed: int) -> Figures:
  """A new byte-level model, with a token for each fixed phrase. Episodes are a third as long."""
  card = ModelCard.from_scratch(layers=2, width=64, heads=4)
  card.tokenizer.backend.add_tokens([*written_call("|", {"query": "|"}).split("|"), *_TAGS])
  card = dataclasses.replace(
    card, config={**card.config, "vocab_size": len(card.tokenizer.backend)}
  )
  (folder / "hf").mkdir(exist_ok=True)
  card.save(folder / "hf")
  save_weights(
    folder / "hf", jax.jit(Decoder(card.arch).random_params)(jax.random.key(seed)), "float32"
  )
  return {}


def uses(run: Path, rows: Sequence[dict[str, Any]]) -> dict[str, float]:
  """Selects among pairs of which 30% have a flipped label, and among one answer of each kind."""
  judge, rng = SearchingJudge(str(run)), random.Random(0)
  flipped = {*rng.sample(range(len(rows)), round(_FLIPPED * len(rows)))}
  pairs = [(row["prompt"], row["chosen"], row["rejected"]) for row in rows]
  votes = judge.votes(
    [(q, b, a) if i in flipped else (q, a, b) for i, (q, a, b) in enumerate(pairs)]
  )
  clean = [place not in flipped for place, found in enumerate(votes) if found == 2]
  pools = [(row["prompt"], rng.sample(CLASSES + NO_CLASS, 5)) for row in rows[:_POOLS]]
  picked = [
    isinstance(rounds, list) and answers[rounds.index(max(rounds))] == row["chosen"]
    for row, (_, answers), rounds in zip(rows, pools, rounds_won(judge, pools), strict=False)
  ]
  return {
    "best of 5": statistics.fmean(picked),
    "pairs kept": len(clean) / len(rows),
    **({"clean of those": statistics.fmean(clean)} if clean else {}),
  }


def correct_if_misled(run: Path, rows: Sequence[dict[str, Any]]) -> float:
  """The accuracy when each search returns a random passage."""
  config = changed(rl_lm.load_config(run / "config.json"), {"search.unrelated": True})
  write_json(run / "unrelated/config.json", config.to_dict())
  judge = SearchingJudge(str(run / "unrelated"), model=str(run / "hf"))
  shown = [(row["prompt"], row["chosen"], row["rejected"]) for row in rows]
  shown = [(q, b, a) if place % 2 else (q, a, b) for place, (q, a, b) in enumerate(shown)]
  return statistics.fmean(v == "AB"[place % 2] for place, v in enumerate(judge.verdicts(shown)))


def main(folder: Path, split: str = "test") -> None:
  # As a trial, so that of several processes only one writes.
  model = rl_lm.sweep("grpo", folder / "model", {"new": write_model}, [0]).folders["new"][0] / "hf"
  keys = {"model.name": str(model), "openrm.held_out": split}
  config = changed(rl_lm.load_config("openrm:tiny"), SHARED | keys)

  def figures(run: Path) -> Figures:
    if not (saved := run / "uses.json").exists():
      rows = [row.fields for row in read_file(str(run / f"synthetic_pairs/{split}.jsonl"))]
      write_json(saved, {"unrelated": correct_if_misled(run, rows), **uses(run, rows)})
    results = read_json(run / "eval.json")
    return {
      **{f"{name} before": results["before"][name] for name in ("correct", "tool_calls")},
      **{name: results["after"][name] for name in ("correct", "tool_calls", "right_tool")},
      **read_json(saved),
    }

  first = rl_lm.sweep(config, folder / split, {"openrm": {}}, SEEDS[split]).folders["openrm"]
  for seed, run in first.items():  # The two arms differ only in the reward.
    copy_warm_start(run, folder / split / f"no_bonus/seed_{seed}")
  print(rl_lm.sweep(config, folder / split, ARMS, SEEDS[split], figures).table())


if __name__ == "__main__":
  main(Path(sys.argv[1]), *sys.argv[2:])
