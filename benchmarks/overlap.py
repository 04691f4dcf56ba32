"""Times staleness 0 and 1 with a reward that waits as long as a step computes.

  python -m benchmarks.overlap [--model=HUB_ID] [--steps=12]

A first run with an instant reward measures the computing. Run it with nothing else on the machine.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from typing import Any

import numpy as np

import rl_lm
from benchmarks.speed.workload import MODEL, spread_reward

_PROMPTS, _WARM_UP = 2, 2


def step_seconds(model: str, steps: int, staleness: int, wait: float) -> float:
  """Returns the mean time between steps, once compiled, when a batch's rewards take `wait`."""
  config = rl_lm.load_config("grpo")
  config.model.name, config.data.train, config.rl.steps = model, "task:arithmetic", steps + _WARM_UP
  config.data.task.levels = (2,)
  config.rollout.update(
    prompts_per_step=_PROMPTS, max_new_tokens=16, ignore_eos=True, max_staleness=staleness
  )
  ends: list[float] = []

  def reward(completions: list[str], **_: Any) -> list[float]:
    time.sleep(wait / _PROMPTS)
    return spread_reward(completions)

  with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
    rl_lm.train(config, folder, reward=reward, hooks=[lambda *_: ends.append(time.monotonic())])
  return float(np.diff(ends[_WARM_UP - 1 :]).mean())


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
  parser.add_argument("--model", default=MODEL)
  parser.add_argument("--steps", type=int, default=12, help="how many are timed")
  args = parser.parse_args()
  computing = step_seconds(args.model, args.steps, 0, 0)
  taking_turns, ahead = (step_seconds(args.model, args.steps, s, computing) for s in (0, 1))
  print(f"A step computes for {computing:.2f} s. With rewards that wait as long, it takes")
  print(f"{taking_turns:.2f} s at staleness 0 and {ahead:.2f} s at 1: {taking_turns / ahead:.2f}x.")


if __name__ == "__main__":
  main()
