"""Measures how often `math_correct` accepts right answers and rejects wrong ones.

    python -m benchmarks.math_agreement marks example_model_solutions.jsonl [--gold test.jsonl]
    python -m benchmarks.math_agreement pairs math500_test.jsonl --solution solution

`marks` compares with the `is_correct` marks in that file of github.com/openai/grade-school-math.
`pairs` grades each row's solution against its own answer, other rows' answers and near misses.
"""

import argparse
import random
import re
from collections.abc import Sequence

from rl_lm.data import read_examples
from rl_lm.errors import UserError
from rl_lm.rewards import math_correct

# How a response may state its answer, for data that has no solutions.
_FORMS = {
  "boxed": r"Adding 17 and 4 gives 21, so we get $\boxed{ANSWER}$.",
  "stated": "Adding 17 and 4 gives 21. The final answer is $ANSWER$.",
  "bare": "ANSWER",
}


def compare_with_marks(args: argparse.Namespace) -> None:
  """Prints the agreement with marks on sampled solutions."""
  rows = read_examples(args.file)
  gold = {e.prompt: str(e.answer) for e in (read_examples(args.gold) if args.gold else rows)}
  results = []
  for row in rows:
    for sample in (value for value in row.fields.values() if isinstance(value, dict)):
      text = sample["solution"].rsplit("\nA:", 1)[0] if args.unmarked else sample["solution"]
      results.append((math_correct(text, gold[row.prompt]), sample["is_correct"]))
  agreed = sum(ours == mark for ours, mark in results)
  print(f"Agreement: {agreed} of {len(results)} ({agreed / len(results):.2%})")
  print(f"Accepted but marked wrong: {results.count((True, False))}")
  print(f"Rejected but marked right: {results.count((False, True))}")


def compare_pairs(args: argparse.Namespace) -> None:
  """Prints the rates in both directions, and each pair that went the unexpected way."""
  rows, unreadable = [], []
  for row in read_examples(args.file):
    try:
      math_correct("0", str(row.answer))
      rows.append(row)
    except UserError:
      unreadable.append(row.answer)
  print(f"Unreadable gold answers: {len(unreadable)} {unreadable}")

  golds, pick = sorted({str(row.answer) for row in rows}), random.Random(0)
  own, others, misses = [], [], []
  for row in rows:
    gold = str(row.answer)
    # A model would not copy the padding of an answer such as 025.
    written = _FORMS[args.form].replace("ANSWER", re.sub(r"^0+(?=\d+$)", "", gold))
    text = row.fields[args.solution] if args.solution else written
    rivals = [other for other in golds if other != gold]
    own.append((text, gold, gold))
    others += [(text, gold, other) for other in pick.sample(rivals, min(args.others, len(rivals)))]
    misses += [(text, gold, miss) for miss in _near_misses(gold)]
  _report("Accepted against its own answer", own, True)
  _report("Rejected against others' answers", others, False)
  _report("Rejected against near misses", misses, False)


def _near_misses(gold: str) -> list[str]:
  """Returns the answer with its first digit changed, and with its last."""
  digits = list(re.finditer("[0-9]", gold))
  changed = (
    f"{gold[: d.start()]}{int(d[0]) % 9 + 1}{gold[d.end() :]}" for d in digits[:1] + digits[-1:]
  )
  return list(dict.fromkeys(changed))


def _report(title: str, cases: Sequence[tuple[str, str, str]], expected: bool) -> None:
  odd = [(own, gold) for text, own, gold in cases if math_correct(text, gold) != expected]
  print(f"{title}: {len(cases) - len(odd)} of {len(cases)}", flush=True)
  for own, gold in odd:
    print(f"  the solution for {own}  against  {gold}")


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
  commands = parser.add_subparsers(required=True)
  marks, pairs = commands.add_parser("marks"), commands.add_parser("pairs")
  for command, run in ((marks, compare_with_marks), (pairs, compare_pairs)):
    command.add_argument("file")
    command.set_defaults(run=run)
  marks.add_argument("--gold", help="take the gold answers from this file instead")
  marks.add_argument(
    "--unmarked", action="store_true", help="drop each solution's 'A:' line, to grade its prose"
  )
  pairs.add_argument("--solution", help="the column of solutions; without it they are made up")
  pairs.add_argument("--form", choices=_FORMS, default="boxed", help="of a made-up solution")
  pairs.add_argument("--others", type=int, default=20, help="other answers for each solution")
  args = parser.parse_args()
  args.run(args)


if __name__ == "__main__":
  main()
