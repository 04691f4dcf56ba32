"""What every judge and teacher can do, whatever runs it."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np

from rl_lm.types import Messages

# Text is continued as it is. Messages go through the model's chat template. One may have `media`,
# a sequence of `Medium`, which come before its text.
Prompt: TypeAlias = str | Messages
Seed: TypeAlias = Sequence[int]


@dataclasses.dataclass(frozen=True)
class Failure:
  """Stands in the place of an answer that could not be had. It is never turned into a score."""

  cause: str


@dataclasses.dataclass(frozen=True)
class Reply:
  """What the model wrote.

  Attributes:
    text: Without the end token or stop string.
    truncated: Whether the token limit ended it.
  """

  text: str
  truncated: bool = False


class Judge(Protocol):
  """A frozen model. Any thread may call it, and no other host takes part."""

  def generate(
    self,
    prompts: Sequence[Prompt],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    seeds: Sequence[Seed] | None = None,
    stop: Sequence[str] = (),
  ) -> Sequence[Reply | Failure]:
    """Answers each prompt.

    Args:
      prompts: Repeat one, with other seeds, for several samples.
      max_new_tokens: The longest reply.
      temperature: 0 takes the likeliest token.
      seeds: A tuple of whole numbers for each prompt. By default, its place in the list.
      stop: Texts that end a reply.
    """

  def probabilities(
    self, prompts: Sequence[Prompt], verdicts: Sequence[str]
  ) -> Sequence[np.ndarray | Failure]:
    """Returns the chance that each prompt gets each of the short `verdicts`. They sum to 1."""


def seeds_for(prompts: Sequence[Prompt], seeds: Sequence[Seed] | None) -> list[tuple[int, ...]]:
  """Returns a seed of plain integers for each prompt."""
  if seeds is None:
    return [(place,) for place in range(len(prompts))]
  if len(seeds) != len(prompts):
    raise ValueError(f"There are {len(seeds)} seeds for {len(prompts)} prompts. Give one each.")
  return [tuple(map(int, seed)) for seed in seeds]


def check_verdicts(verdicts: Sequence[str]) -> None:
  """Refuses verdicts that a reply could not tell apart."""
  distinct = {verdict.casefold() for verdict in verdicts if verdict and verdict == verdict.strip()}
  if isinstance(verdicts, str) or len(distinct) < max(len(verdicts), 2):
    raise ValueError(f"Give two or more different verdicts, with no space around, not {verdicts}.")


def before_stop(text: str, stop: Sequence[str]) -> str:
  """Returns `text` up to the first of the stop strings."""
  return text[: min((text.index(end) for end in stop if end in text), default=len(text))]
