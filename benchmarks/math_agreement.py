"""Measures how often `math_correct` agrees with the marks on GSM8K's sampled model solutions.

    python -m benchmarks.math_agreement example_model_solutions.jsonl [--gold test.jsonl]

Both files are in github.com/openai/grade-school-math.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from rl_lm.rewards import math_correct


def _rows(path: Path) -> list[dict[str, Any]]:
  with path.open(encoding="utf-8") as file:
    return [json.loads(line) for line in file if line.strip()]


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
  parser.add_argument("solutions", type=Path)
  parser.add_argument("--gold", type=Path, help="take the gold answers from this file instead")
  parser.add_argument(
    "--unmarked", action="store_true", help="drop each solution's 'A:' line, to grade its prose"
  )
  args = parser.parse_args()

  rows = _rows(args.solutions)
  source, field = (_rows(args.gold), "answer") if args.gold else (rows, "ground_truth")
  gold = {row["question"]: row[field] for row in source}
  results = []
  for row in rows:
    for sample in (value for value in row.values() if isinstance(value, dict)):
      text = sample["solution"].rsplit("\nA:", 1)[0] if args.unmarked else sample["solution"]
      results.append((math_correct(text, gold[row["question"]]), sample["is_correct"]))
  agreed = sum(ours == mark for ours, mark in results)
  print(f"Agreement: {agreed} of {len(results)} ({agreed / len(results):.2%})")
  print(f"Accepted but marked wrong: {results.count((True, False))}")
  print(f"Rejected but marked right: {results.count((False, True))}")


if __name__ == "__main__":
  main()
