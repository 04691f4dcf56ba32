"""What a method supplies to the loop, and the handle that the loop gives it.

`Reward`, `Advantage` and `Objective` are in `rl_lm.types`, and an optimizer is optax's.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np

from rl_lm.model.tokenizer import Tokenizer
from rl_lm.sampling import Completion, Request, SamplingParams
from rl_lm.types import Episode, Example, Group, Messages, Objective, PyTree, Reward

F = TypeVar("F", bound=Callable[..., Any])


def declares(**attributes: Any) -> Callable[[F], F]:
  """Gives a seam that is a function the attributes that a class would have in its body."""

  def decorate(function: F) -> F:
    vars(function).update(attributes)
    return function

  return decorate


class Handle(Protocol):
  """The run's models, for a method to generate and score with.

  Attributes:
    seed: The config's seed.
    step: How many steps the stage has finished. For a prompt source or a collector that works
      ahead, how many it will have finished when their batch is trained on.
    version: How many steps the weights have been trained for.
    tokenizer: The policy's tokenizer.
    params: The weights of each named model, such as `policy` and `reference`. An update reuses the
      policy's memory, so copy them to keep them.
    optimizer_states: The optimizer's state of each model that has one.
    coefficients: The objective's traced scalars. Changing one compiles nothing.
  """

  seed: int
  step: int
  tokenizer: Tokenizer
  params: dict[str, PyTree]
  optimizer_states: dict[str, PyTree]
  coefficients: dict[str, float]

  @property
  def version(self) -> int: ...

  def generate(
    self, requests: Sequence[Request], sampling: SamplingParams, model: str = "policy"
  ) -> list[Completion]:
    """Answers the requests, in order."""

  def stream(
    self, requests: Sequence[Request], sampling: SamplingParams, model: str = "policy"
  ) -> Iterator[Completion]:
    """Like `generate`, but yields each completion once it and those before it have ended."""

  def score(self, reward: Reward, groups: Iterable[Group], count: int) -> list[Group]:
    """Returns `count` groups with their scores."""

  def logprobs(self, episodes: Sequence[Episode], model: str = "policy") -> list[np.ndarray]:
    """Returns each episode's log-probs at the training temperature, shape [T]."""

  def outputs(
    self, episodes: Sequence[Episode], objective: Objective, model: str = "policy"
  ) -> dict[str, list[np.ndarray]]:
    """Likewise returns `logprob`, `entropy` and the outputs of the objective's heads, by name."""

  def embed(self, texts: Sequence[str], model: str = "policy") -> np.ndarray:
    """Returns the mean of each text's final hidden states, shape [N, width]."""

  def more_examples(self, count: int, attempt: int) -> Sequence[Example]:
    """For a collector: asks the prompt source again for this step. Attempts count from 1."""


class Generator(Protocol):
  """An engine that writes responses. `rl_lm.sampling.Sampler` is the built-in one."""

  def stream(
    self, params: PyTree, requests: Sequence[Request], sampling: SamplingParams
  ) -> Iterator[tuple[int, Completion]]:
    """Yields each request's index and completion, in any order.

    `params` is the decoder's tree, on the sampler's mesh, and lasts only until the last is yielded.
    """


class PromptSource(Protocol):
  """Chooses each step's examples, and sees how they went.

  It may also have `step_metrics()`, whose numbers are logged after each step, and `stop_workers()`,
  which is called when the stage ends or fails.
  """

  def examples(self, count: int, run: Handle) -> Sequence[Example]:
    """Returns the examples for step `run.step`."""

  def observe(self, groups: Sequence[Group]) -> None:
    """Takes note of their scored groups."""


@runtime_checkable
class Stateful(Protocol):
  """Any seam with these two methods is saved with each checkpoint, and resumes exactly.

  The state is read after every step. If it is large, add `snapshot_state()`, which is then called
  instead. It returns a function that gives the state as it was at that call. That function is
  called only for a checkpoint, perhaps partway through the next step, and never after a later one.
  """

  def get_state(self) -> Any:
    """Returns what to save, as JSON values."""

  def set_state(self, state: Any) -> None:
    """Restores it."""


# (example, the policy's turns so far) -> messages or text to append, or None to end the episode.
Environment: TypeAlias = Callable[[Example, Sequence[str]], Messages | str | None]

# Examples to scored groups. A wrapper takes one collector and returns another.
Collector: TypeAlias = Callable[[Sequence[Example], Handle], Sequence[Group]]

# Episodes to new per-token columns: by name, an array [T, ...] for each episode.
Annotator: TypeAlias = Callable[[Sequence[Episode], Handle], Mapping[str, Sequence[np.ndarray]]]

# An evaluation set's scored groups to numbers that no single episode has, such as an F1 score.
Figures: TypeAlias = Callable[[Sequence[Group], Handle], Mapping[str, float | None]]

# Runs after a step, given its metrics. It may change the run, and return more metrics.
Hook: TypeAlias = Callable[[Handle, Mapping[str, float]], Mapping[str, float] | None]
