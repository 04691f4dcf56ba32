"""Tracks which of a case's facts the patient has told."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from rl_lm.recipes.promed.cases import Case
from rl_lm.recipes.promed.dialogue import Dialogue
from rl_lm.rewards.judges import Failure


@dataclasses.dataclass(frozen=True)
class Knowledge:
  """What the doctor knows of a case.

  Attributes:
    heard: The sentences of the patient's replies, each once.
    known: The places of the facts that they and the opening support.
    failure: Why that could not be told, at this turn or an earlier one.
  """

  case: Case
  heard: tuple[str, ...] = ()
  known: frozenset[int] = frozenset()
  failure: str = ""

  def coverage(self, weights: Sequence[float]) -> float:
    """Returns the weight of the known facts."""
    return sum(weights[place] for place in sorted(self.known))


# For each, the places of the facts that its opening and what it has heard support.
Check: TypeAlias = Callable[[Sequence[Knowledge]], Sequence[Collection[int] | Failure]]


class FactTracker:
  """Checks the facts anew whenever the patient says something new. It never reads the doctor."""

  def __init__(self, check: Check, dialogue: Dialogue) -> None:
    self._check, self._last_call, self._unknown = check, dialogue.last_call, _bare(dialogue.unknown)

  def at_start(self, cases: Sequence[Case]) -> list[Knowledge]:
    """Returns what each opening tells."""
    return self._checked(list(map(Knowledge, cases)), [bool(case.opening) for case in cases])

  def after(self, before: Sequence[Knowledge], replies: Sequence[Any]) -> list[Knowledge]:
    """Returns what is known once each has had its reply, which is a message."""
    states = list(map(self._hearing, before, replies))
    news = [now.heard != earlier.heard for now, earlier in zip(states, before, strict=True)]
    return self._checked(states, news)

  def _hearing(self, state: Knowledge, reply: Any) -> Knowledge:
    if state.failure:
      return state
    if cause := reply.get("failed"):
      return dataclasses.replace(state, failure=f"The patient failed: {cause}")
    said = sentences(reply["content"].removesuffix(self._last_call))
    # "I don't know if he has a fever" would pay the doctor for naming a fact.
    told = (s for s in said if _bare(s)[: len(self._unknown) or None] != self._unknown)
    return dataclasses.replace(state, heard=tuple(dict.fromkeys([*state.heard, *told])))

  def _checked(self, states: list[Knowledge], have_news: Sequence[bool]) -> list[Knowledge]:
    due = [index for index, has_news in enumerate(have_news) if has_news]
    for index, found in zip(due, self._check([states[i] for i in due]) if due else (), strict=True):
      state = states[index]
      if isinstance(found, Failure):
        states[index] = dataclasses.replace(state, failure=f"The checker failed: {found.cause}")
      else:
        known = frozenset([*range(state.case.shown), *found])
        states[index] = dataclasses.replace(state, known=known)
    return states


def sentences(text: str) -> list[str]:
  """Splits a text after full stops and the like, and at the ends of lines."""
  return list(filter(None, map(str.strip, re.split(r"(?<=[.!?])\s+(?=[A-Z])|\n", text))))


def _bare(text: str) -> list[str]:
  return re.findall(r"\w+", text.casefold())
