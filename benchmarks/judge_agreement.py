"""How often a judge prefers the response that PandaLM's annotators did. See docs/rlaif.md.

  python -m benchmarks.judge_agreement testset-v1.json HuggingFaceTB/SmolLM2-360M-Instruct

It takes one short pair for each prompt, so that the pairs are independent draws.
"""

import argparse
import json
import random
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from scipy import stats

from rl_lm.rewards.judged import JudgeReward, Preference


def read_pairs(path: Path, longest: int) -> list[tuple[str, str, str]]:
  """Returns each prompt, the response that two or three annotators preferred, and the other."""
  rows, pairs = json.loads(path.read_bytes()), {}
  random.Random(0).shuffle(rows)
  for row in rows:
    prompt = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
    votes = [row[f"annotator{number}"] for number in (1, 2, 3)]
    for winner in (1, 2):
      better, worse = (str(row[f"response{number}"]) for number in (winner, 3 - winner))
      if votes.count(winner) >= 2 and better != worse and len(prompt + better + worse) <= longest:
        pairs[prompt] = prompt, better, worse
  return list(pairs.values())


def share(hits: Sequence[bool]) -> str:
  low, high = stats.binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
  return f"{sum(hits)} of {len(hits)}, {statistics.fmean(hits):.0%} ({low:.0%} to {high:.0%})"


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("file", type=Path)
  parser.add_argument("model")
  parser.add_argument("--url", default="")
  parser.add_argument("--key_variable", default="")
  parser.add_argument("--pairs", type=int, help="at most so many")
  parser.add_argument("--longest", type=int, default=400, help="characters, with both responses")
  flags = parser.parse_args()
  pairs = read_pairs(flags.file, flags.longest)[: flags.pairs]
  answers = JudgeReward(flags.model, url=flags.url, key_variable=flags.key_variable).compare(pairs)
  found = [answer for answer in answers if isinstance(answer, Preference)]
  decided = [one for one in found if one.probability != 0.5]
  print(f"Failed: {len(answers) - len(found)}. Tied: {len(found) - len(decided)}.")
  if not decided:
    sys.exit(f"The judge decided no pair. Its first answers: {answers[:3]}")
  print("Agrees, over both orders:", share([one.probability > 0.5 for one in decided]))
  print("Agrees, if shown the better first:", share([one.shown_first > 0.5 for one in found]))
  print("Agrees, if shown it second:", share([one.shown_second > 0.5 for one in found]))
  print("The longer response agrees:", share([len(a) > len(b) for _, a, b in pairs]))
  print("Same pick in both orders:", share([(a - 0.5) * (b - 0.5) > 0 for a, b in found]))
  print(f"Mean chance of A: {statistics.fmean((a + 1 - b) / 2 for a, b in found):.3f}")
  margin = statistics.fmean(abs(one.probability - 0.5) for one in found)
  print(f"Mean distance of a label from 1/2: {margin:.3f}")


if __name__ == "__main__":
  main()
