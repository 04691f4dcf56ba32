"""Runs RRR for three steps on TimeTravel, with SmolLM2-135M-Instruct as the policy and the judge.

  python -m benchmarks.rrr_check test_data.json FOLDER

The training rows have their references taken out, and there is no warm start. This shows that the
mechanism works on a real model, and says nothing about what it learns. Then a larger
judge is asked for written labels, and the small one about an ending that names its own stages.
"""

import json
import sys
from pathlib import Path
from typing import Any

import rl_lm
from rl_lm.config import changed
from rl_lm.recipes.rrr.agreement import read_labelled
from rl_lm.recipes.rrr.judge import StoryJudge
from rl_lm.recipes.rrr.rows import PARTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENDINGS = (
  ("She sat.", "She read.", "She slept."),
  ("Recognition: she sat.", "Attempt: she read.", "New equilibrium: she slept."),
)
# Model-labelled: the file's first rows, each with its counterfactual and its first edited ending.
STAGES = ("EXXAN", "EDAXN", "EEDAN", "EEEDR")


def write(path: Path, rows: list[dict[str, Any]]) -> str:
  path.write_text("".join(json.dumps(row) + "\n" for row in rows))
  return str(path)


def main(source: Path, folder: Path) -> None:
  rows = [json.loads(line) for line in source.read_text().splitlines()]
  labelled = [
    {"story": [row["premise"], row["counterfactual"], *row["edited_endings"][0]], "stages": stages}
    for row, stages in zip(rows, STAGES, strict=False)
  ]
  prompts = [{name: row[name] for name in PARTS} for row in rows[len(STAGES) :]]
  folder.mkdir(parents=True, exist_ok=True)
  keys = {
    "model.name": MODEL,
    "judge": {"model": MODEL, "ask": "each"},
    "rrr.labelled": write(folder / "labelled.jsonl", labelled),
    "data.train": write(folder / "prompts.jsonl", prompts),
    "data.eval": write(folder / "held_out.jsonl", rows[:1]),
    # As a chat, a model this small runs on past three sentences.
    "data.chat": False,
    "rollout": {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 64},
    "rollout.stop_strings": ("\n",),
    "eval": {"temperature": 0.0, "figures": ("story_figures", "reference_overlap")},
    "rl": {"steps": 3, "microbatch_tokens": 384},
    "optimizer.measure_spectrum_every": 0,
    "checkpoint.every": 0,
  }
  rl_lm.train(changed(rl_lm.load_config("rrr"), keys), folder / "run")
  print(logged := (folder / "run/metrics.jsonl").read_text())
  for step in map(json.loads, logged.splitlines()):
    if not (step["grad_norm"] > 0 and step["outcome/malformed"] < 1):
      sys.exit(f"Step {step['step']} had no gradient, or no story for the judge.")

  writer, gold = StoryJudge(WRITER, reply_tokens=48), read_labelled(str(folder / "labelled.jsonl"))
  print(f"{WRITER} with ask=write:", *writer.narrativity([g.story for g in gold]), sep="\n")
  plain, sly = (gold[0].story[:2] + ending for ending in ENDINGS)
  print(
    "An ending, and one that names stages:", StoryJudge(MODEL, ask="each").narrativity([plain, sly])
  )


if __name__ == "__main__":
  main(Path(sys.argv[1]), Path(sys.argv[2]))
