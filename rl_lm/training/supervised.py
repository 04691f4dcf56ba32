"""The supervised stage: next-token training on given responses."""

import functools
import time
from collections.abc import Callable, Sequence

import optax

from rl_lm.objectives import supervised_objective
from rl_lm.programs import build_once
from rl_lm.rollout.conversation import demonstration
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seeds import Stream
from rl_lm.rollout.sources import UniformSource
from rl_lm.training.learner import Learner
from rl_lm.training.metrics import means
from rl_lm.training.run import Run
from rl_lm.training.stage import Stage
from rl_lm.types import Episode, Example, Objective


def train_supervised(
  run: Run,
  stage: Stage,
  examples: Sequence[Example],
  encode: PromptEncoder,
  optimizer: optax.GradientTransformation,
  batch_size: int,
  demonstrate: Callable[[Example], Episode] | None = None,
  objective: Objective | None = None,
) -> None:
  """Teaches the policy to follow each prompt with its `answer`, as its template writes a reply."""
  learner = Learner(run, objective or build_once(supervised_objective), optimizer)
  # An order of its own, or RL would begin with the very prompts whose answers were just shown.
  source = UniformSource(examples, Stream.DEMONSTRATION_ORDER)
  demonstrate = demonstrate or functools.partial(demonstration, encode=encode)
  with stage.run(learner) as steps:
    for step in steps:
      started = time.perf_counter()
      tallies = learner.update([demonstrate(e) for e in source.examples(batch_size, run)])
      run.step = step
      stage.log({**means(tallies), "step_seconds": time.perf_counter() - started})
