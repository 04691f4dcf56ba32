"""Grades a coding data set's own solutions, and each against the next row's tests.

python -m benchmarks.code_agreement HumanEval.jsonl.gz
"""

import dataclasses
import sys
import time

import rl_lm
from rl_lm.commands import datasets, resolve
from rl_lm.types import Episode, Outcome


def main(source: str) -> None:
  config = rl_lm.load_config("coding")
  reward = resolve.reward_of(config)
  examples = datasets.read_source(config, source, "test", reward)[:]
  reward.check_gold(examples)
  own = [Episode.given(example, (), (), example.answer or "") for example in examples]
  others = [dataclasses.replace(e, text=own[place - 1].text) for place, e in enumerate(own)]
  for name, episodes in (("own", own), ("another row's", others)):
    started = time.perf_counter()
    right = [score.outcome == Outcome.CORRECT for score in reward(episodes)]
    print(f"{name}: {sum(right)} of {len(right)} pass, in {time.perf_counter() - started:.0f} s")
    print(*(e.example.id for e, ok in zip(episodes, right, strict=True) if ok != (episodes is own)))


if __name__ == "__main__":
  main(sys.argv[1])
