"""Tries each of reasoning-gym's generators as a task, and prints those that misbehave or are slow.

  python -m benchmarks.gym_verifiers [NAME ...]

Each gives two training problems. Its own answers must be graded right, and nonsense wrong. So
must a hedge between the two answers, in one order at least.
"""

import sys
import time
from collections.abc import Sequence

import numpy as np

import rl_lm
from rl_lm import tasks
from rl_lm.commands import resolve
from rl_lm.errors import UserError
from rl_lm.tasks import gym
from rl_lm.types import Episode, Example, Outcome, Reward


def is_right(reward: Reward, example: Example, answer: str) -> bool:
  nothing = np.zeros(0, int)
  (score,) = reward([Episode(example, (), nothing, nothing, nothing, f"<answer>{answer}</answer>")])
  if score.total is None:
    raise UserError(score.error)
  return score.outcome == Outcome.CORRECT


def main(names: Sequence[str]) -> None:
  reward, sound = resolve.reward_of(rl_lm.load_config("reasoning_gym")), 0
  names = names or gym.ask("names", [""])
  for name in names:
    try:
      started = time.perf_counter()
      examples = tasks.generate(f"gym.{name}", "train", 2)
      seconds = (time.perf_counter() - started) / 2
      own = [is_right(reward, e, e.answer) for e in examples if e.answer is not None]
      fooled = any(is_right(reward, e, text) for e in examples for text in ("no idea", "nan"))
      first, other = (example.answer for example in examples)
      hedges = f"{first} or {other}", f"{other} or {first}"
      hedged = first != other and all(is_right(reward, examples[0], text) for text in hedges)
    except UserError as error:
      print(f"{name}: {error}", flush=True)
      continue
    sound += all(own) and not (fooled or hedged)
    notes = {
      "has no answer of its own": not own,
      "REJECTS ITS OWN ANSWER": not all(own),
      "ACCEPTS NONSENSE": fooled,
      "ACCEPTS A HEDGE": hedged,
      "needs the sandbox": gym.ask("evaluating", gym.Spec(name, {})),
      f"{seconds:.1f} s a problem": seconds > 0.3,
    }
    if found := [note for note, holds in notes.items() if holds]:
      print(f"{name}: {'; '.join(found)}", flush=True)
  print(f"{sound} of {len(names)} generators graded as they should.")


if __name__ == "__main__":
  main(sys.argv[1:])
