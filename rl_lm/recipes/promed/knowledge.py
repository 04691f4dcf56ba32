"""Tracks which of a case's facts the patient has told."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from rl_lm.recipes.promed.cases import Case
from rl_lm.recipes.promed.checking import Check
from rl_lm.recipes.promed.dialogue import Dialogue
from rl_lm.rewards.judges import Failure


@dataclasses.dataclass(frozen=True)
class Knowledge:
  """What the doctor knows of a case.

  Attributes:
    heard: The opening and the patient's replies, each once.
    known: The places of the facts that they support.
    failure: Why that could not be told, at this turn or an earlier one.
  """

  case: Case
  heard: tuple[str, ...] = ()
  known: frozenset[int] = frozenset()
  failure: str = ""

  def coverage(self, weights: Sequence[float]) -> float:
    """Returns the weight of the known facts."""
    return sum(weights[place] for place in sorted(self.known))


class FactTracker:
  """Checks each unknown fact against all that was heard, whenever that grows.

  It never reads the doctor's turns, so guessing a fact earns nothing. A known fact stays known.
  """

  def __init__(self, check: Check, dialogue: Dialogue) -> None:
    self._check, self._dialogue = check, dialogue

  def at_start(self, cases: Sequence[Case]) -> list[Knowledge]:
    """Returns what each opening tells."""
    return self._checked(
      [Knowledge(c, (c.opening,) * bool(c.opening), frozenset(range(c.shown))) for c in cases],
      [bool(case.opening) and not case.shown for case in cases],
    )

  def after(self, before: Sequence[Knowledge], replies: Sequence[Any]) -> list[Knowledge]:
    """Returns what is known once each has had its reply, which is a message."""
    states = list(map(self._hearing, before, replies))
    news = [now.heard != earlier.heard for now, earlier in zip(states, before, strict=True)]
    return self._checked(states, news)

  def _hearing(self, state: Knowledge, reply: Any) -> Knowledge:
    if cause := reply.get("failed"):
      return dataclasses.replace(state, failure=state.failure or f"The patient failed: {cause}")
    text = reply["content"].removesuffix(self._dialogue.last_call)
    if state.failure or text in (*state.heard, self._dialogue.unknown):
      return state
    return dataclasses.replace(state, heard=(*state.heard, text))

  def _checked(self, states: list[Knowledge], have_news: Sequence[bool]) -> list[Knowledge]:
    due = {
      index: unknown
      for index, state in enumerate(states)
      if have_news[index] and (unknown := sorted({*range(len(state.case.facts))} - state.known))
    }
    asked = [
      (states[i].heard, states[i].case.facts[p]) for i, places in due.items() for p in places
    ]
    distinct = list(dict.fromkeys(asked))
    verdicts = dict(zip(distinct, self._check(distinct) if distinct else (), strict=True))
    for index, places in due.items():
      state = states[index]
      found = [verdicts[state.heard, state.case.facts[place]] for place in places]
      if causes := [verdict.cause for verdict in found if isinstance(verdict, Failure)]:
        states[index] = dataclasses.replace(state, failure=f"The checker failed: {causes[0]}")
      else:
        told = itertools.compress(places, found)
        states[index] = dataclasses.replace(state, known=state.known.union(told))
    return states
