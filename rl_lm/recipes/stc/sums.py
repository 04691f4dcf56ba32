"""Worked sums with slips, and their exact teacher: the task of `stc:tiny` and of the study."""

import random
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.recipes.stc.teacher import FINAL_ANSWER
from rl_lm.rewards.checkers import check_integer
from rl_lm.rewards.judges import Reply
from rl_lm.rewards.outcomes import BINARY_VALUES, OutcomeReward
from rl_lm.types import Messages

_ADDITION = re.compile(r"(\d{1,9})\+(\d{1,9})=(\d{1,9})(?:\nA:(\d{1,9}))?")


def worked_sums(row: dict[str, Any], slips: float = 0.25) -> dict[str, Any]:
  """A row function for prompts such as `3+8+5=`. It adds `worked`, in which some steps slip."""
  if not re.fullmatch(r"\d+(\+\d+)+=", str(row.get("prompt"))):
    return row
  draws, lines = random.Random(row["prompt"]), []
  total, *terms = map(int, row["prompt"][:-1].split("+"))
  for term in terms:
    slip = draws.choice([-10, -2, -1, 1, 2, 10]) if draws.random() < slips else 0
    lines.append(f"{total}+{term}={(total := abs(total + term + slip))}")
  return {**row, "worked": "\n".join([*lines, f"A:{total}"])}


def sum_answer() -> OutcomeReward:
  """Returns the reward for ending in `A:` and the sum. `math` would spend long on the garbled."""
  return OutcomeReward(BINARY_VALUES, lambda text: text.rpartition("\nA:")[2], check_integer)


def step_is_right(problem: str, steps: Sequence[str], place: int) -> bool:
  """Judges a step against the value written before it, so that one slip marks one step."""
  terms, found = re.findall(r"\d+", problem), _ADDITION.fullmatch(steps[place])
  before = re.findall(r"\d+", steps[place - 1])[-1:] if place else terms[:1]
  if not found or [found[1], found[2]] != before + terms[place + 1 : place + 2]:
    return False
  return int(found[1]) + int(found[2]) == int(found[3]) and found[4] in (None, found[3])


class SumChecker:
  """A teacher whose justification is the step's true sum."""

  def generate(self, prompts: Sequence[Messages], **_: Any) -> list[Reply]:
    found = (_ADDITION.match(_quoted("step", chat)) for chat in prompts)
    return [Reply(str(int(sum_[1]) + int(sum_[2])) if sum_ else "?") for sum_ in found]

  def probabilities(self, prompts: Sequence[Messages], verdicts: Sequence[str]) -> list[np.ndarray]:
    return [np.array([right, not right], float) for right in map(self._is_right, prompts)]

  def _is_right(self, chat: Messages) -> bool:
    problem, step = _quoted("problem", chat), _quoted("step", chat)
    if FINAL_ANSWER in chat[-1]["content"]:
      return step.endswith(f"A:{sum(map(int, re.findall('[0-9]+', problem)))}")
    steps = [*filter(None, _quoted("earlier", chat).split("\n\n")), step]
    return step_is_right(problem, steps, len(steps) - 1)


def _quoted(name: str, chat: Messages) -> str:
  found = re.search(f"<{name}>\n(.*)\n</{name}>", chat[0]["content"], re.DOTALL)
  return found[1] if found else ""
