"""Runs OpenRM and its two uses for a few steps, with SmolLM2-135M-Instruct in every role.

  python -m benchmarks.openrm_check CRANFIELD_FOLDER PANDALM.json FOLDER

The judge searches Cranfield's abstracts with BM25, and trains on the pairs made from them. So
small a teacher writes few and poor ones, so four that a script cuts from titles join them, and four
of PandaLM's shortest. The uses are tried on those same pairs. This shows that the mechanism works
on a real model, and says nothing about what it learns.
"""

import json
import sys
from pathlib import Path
from typing import Any

import rl_lm
from benchmarks.studies.digit_tasks import write_rows
from rl_lm.config import changed
from rl_lm.errors import UserError
from rl_lm.recipes.openrm.judge import SearchingJudge
from rl_lm.recipes.openrm.selection import rounds_won
from rl_lm.retrieval import read_corpus

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHARED: dict[str, Any] = {
  "model.name": MODEL,
  "optimizer": {"learning_rate": 1e-5, "measure_spectrum_every": 0},
  "rl.microbatch_tokens": 256,
  "checkpoint.every": 0,
}


def shortest(source: Path, count: int) -> list[dict[str, Any]]:
  """Returns a pair for each of the shortest prompts, among those whose three labels agree."""
  rows = [
    row
    for row in json.loads(source.read_text())
    if {row[f"annotator{n}"] for n in "123"} in ({1}, {2})
    and row["response1"] != row["response2"]
    and all(isinstance(row[side], str) and row[side] for side in ("response1", "response2"))
  ]
  by_prompt: dict[str, dict[str, Any]] = {}
  for row in sorted(rows, key=lambda row: len(json.dumps(row))):
    by_prompt.setdefault(row["instruction"], row)
  return [*by_prompt.values()][:count]


def title_pairs(cranfield: str, count: int) -> list[dict[str, Any]]:
  """Each asks for the end of a title, and has that of another as the wrong answer."""
  titles = [words for d in read_corpus(cranfield) if len(words := d.title.split()[:-1]) == 6]
  return [
    {
      "prompt": f"Complete: {' '.join(own[:4])}",
      "chosen": " ".join(own[4:]),
      "rejected": " ".join(other[4:]),
      "tool": "papers",
    }
    for own, other in zip(titles[:count], titles[count:], strict=False)
  ]


def main(cranfield: str, pandalm: Path, folder: Path) -> None:
  labelled, titles, judge = shortest(pandalm, 4), title_pairs(cranfield, 4), folder / "judge"
  write_rows(folder / "pandalm.jsonl", labelled)
  write_rows(folder / "titles.jsonl", titles)
  both = f"{folder}/titles.jsonl,{folder}/pandalm.jsonl"
  keys: dict[str, Any] = {
    "data": {"train": both, "instruction": "Which is better?"},
    "search": {"corpora": f"papers={cranfield}", "passages": 1, "words": 40},
    "search.briefing": "You can search papers.",
    "teacher.model": MODEL,
    "openrm": {"pairs": 16, "held_out_pairs": 0, "margin": 0.0, "length_ratio": 3.0},
    "openrm.teacher_tokens": 48,
    "supervised": {"steps": 12, "batch_size": 2},
    "supervised.optimizer": {"learning_rate": 3e-4, "warmup_steps": 2},
    "rollout": {"prompts_per_step": 3, "group_size": 4, "max_rows": 4},
    "rollout.max_new_tokens": 128,
    "rollout.temperature": 0.8,
    "rl.steps": 2,
  }
  rl_lm.train(changed(rl_lm.load_config("openrm"), _SHARED | keys), judge)
  print((judge / "synthetic_pairs/train_summary.json").read_text())
  print((judge / "metrics.jsonl").read_text())

  endings = [row["chosen"] for row in titles]
  print(rounds_won(SearchingJudge(str(judge)), [(titles[-1]["prompt"], endings)]), flush=True)

  keys = {"recipe": "select_pairs", "select_pairs.run": str(judge), "data.train": both}
  keys |= {"rollout.prompts_per_step": 1, "rl.steps": 1}
  try:
    rl_lm.train(changed(rl_lm.load_config("dpo"), _SHARED | keys), folder / "dpo")
  except UserError as error:  # So weak a judge may confirm no pair.
    print(error)
  else:
    print((folder / "dpo/selected_pairs/summary.json").read_text())
    print((folder / "dpo/metrics.jsonl").read_text())


if __name__ == "__main__":
  main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
