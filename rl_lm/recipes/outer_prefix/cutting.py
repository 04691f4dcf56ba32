"""Splits a solution into steps, and decides where its prefix ends and whether it is kept."""

import bisect
import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from rl_lm.errors import UserError, choose
from rl_lm.model.tokenizer import Tokenizer

# A line's end, or a full stop that is neither inside 3.14 nor after the number of a list's item.
STEP_END = r"(?m)\n|\u3002|(?<!^\d)(?<!^\d\d)\.(?= )"
FINAL_ANSWER = r"(?m)\\boxed|<answer>|(?:####|^A:) *\$?-?\d|(?i:answer)(?: is\b|:)\s*\S"


def step_means(values: np.ndarray, ends: Sequence[int]) -> list[float]:
  """Returns each step's mean of the tokens' `values` [T]. Step j stops before token `ends[j]`."""
  return [float(step.mean()) for step in np.split(values, ends[:-1])]


def steps_before_largest_fall(entropies: Sequence[float]) -> int:
  """Returns the smallest L from 1 to n - 1 that maximizes H[L] - H[L + 1], counting from 1."""
  return int(np.argmax(-np.diff(entropies))) + 1


@dataclasses.dataclass(frozen=True)
class Cutter:
  """The recipe's options of these names, and `limit`, which is `rollout.max_new_tokens`."""

  cut: str = "entropy"
  step_end: str = STEP_END
  final_answer: str = FINAL_ANSWER
  room: float = 0.25
  limit: int = 256

  def __post_init__(self) -> None:
    choose("outer_prefix.cut", self.cut, dict.fromkeys(["entropy", "random"]))
    if not 0 <= self.room < 1:
      raise UserError(f"outer_prefix.room is {self.room}, but must be at least 0 and below 1.")
    for name in ("step_end", "final_answer"):
      try:
        re.compile(getattr(self, name))
      except re.error as error:
        raise UserError(f"outer_prefix.{name} must be a regular expression: {error}.") from None

  def split(self, solution: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Returns the solution's tokens, and how many of them lie before the end of each step.

    A token belongs to the step that it starts in. Blank text is never a step of its own.
    """
    encoded = tokenizer.backend(
      solution, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    tokens, starts = encoded["input_ids"], [start for start, _ in encoded["offset_mapping"]]
    ends, begun = [], 0
    for match in re.finditer(self.step_end, solution):
      end = bisect.bisect_left(starts, match.end())
      if end < len(tokens) and solution[begun : starts[end]].strip():
        ends.append(end)
        begun = starts[end]
    return tokens, [*(ends if solution[begun:].strip() else ends[:-1]), len(tokens)]

  def steps_to_keep(self, entropies: Sequence[float], seed: Sequence[int]) -> int:
    """Chooses among two or more steps with these mean entropies. The last is never kept."""
    if self.cut == "random":
      return int(np.random.default_rng(seed).integers(1, len(entropies)))
    return steps_before_largest_fall(entropies)

  def fault(self, prefix: str, tokenizer: Tokenizer) -> str | None:
    """Returns why the prefix must be dropped, if it must."""
    tokens = tokenizer.encode(prefix)
    if self.final_answer and re.search(self.final_answer, prefix):
      return "final_answer"
    if self.limit - len(tokens) < max(self.room * self.limit, 1):
      return "no_room"
    # To the weak model it was text, but it would end the policy's turn or open another.
    special = tokenizer.decode(tokens) != tokenizer.decode(tokens, keep_special=True)
    return "special_token" if special or set(tokens) & set(tokenizer.stop_ids) else None
