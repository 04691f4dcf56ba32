"""Tracks which of a case's facts the patient has told."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from rl_lm.recipes.promed.cases import Case
from rl_lm.recipes.promed.dialogue import Dialogue
from rl_lm.recipes.promed.models import frozen_model
from rl_lm.rewards.judges import Failure, quoted
from rl_lm.types import Messages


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
  """Has the section `fact_checker` summarise what was heard, and check each unknown fact in that.

  It never reads the doctor's turns, so guessing a fact earns nothing. A known fact stays known.
  """

  def __init__(self, config: ConfigDict, summary_tokens: int, threshold: float) -> None:
    methods = ["probabilities", *["generate"] * bool(summary_tokens)]
    self.checker = frozen_model(config, "fact_checker", *methods)
    self._dialogue = Dialogue.of(config)
    self._summary_tokens, self._threshold = summary_tokens, threshold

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
    notes = self._notes([states[index].heard for index in due])
    asked = {
      (index, place): (note, states[index].case.facts[place])
      for index, places in due.items()
      if not isinstance(note := notes[states[index].heard], Failure)
      for place in places
    }
    verdicts = self._verdicts(list(asked.values()))
    for index, places in due.items():
      state, note = states[index], notes[states[index].heard]
      found = [note] if isinstance(note, Failure) else [verdicts[asked[index, p]] for p in places]
      if causes := [x.cause for x in found if isinstance(x, Failure)]:
        states[index] = dataclasses.replace(state, failure=f"The checker failed: {causes[0]}")
      else:
        told = {p for p, chances in zip(places, found, strict=True) if chances[0] > self._threshold}
        states[index] = dataclasses.replace(state, known=state.known | told)
    return states

  def _notes(self, heard: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], Any]:
    """Returns the text to check against, or a `Failure`. One statement needs no summary."""
    notes: dict[tuple[str, ...], Any] = {texts: "\n".join(texts) for texts in heard}
    if long := [texts for texts in notes if len(texts) > 1 and self._summary_tokens]:
      task = "Summarise all that the statements say about the patient. Add nothing."
      prompts = [_chat({"statements": notes[texts]}, task) for texts in long]
      replies = self.checker.generate(prompts, max_new_tokens=self._summary_tokens)
      for texts, reply in zip(long, replies, strict=True):
        if isinstance(reply, Failure):
          notes[texts] = reply
        elif not reply.truncated:  # A summary that is cut lacks the newest reply most of all.
          notes[texts] = reply.text
    return notes

  def _verdicts(self, pairs: Sequence[tuple[str, str]]) -> dict[tuple[str, str], Any]:
    if not (distinct := list(dict.fromkeys(pairs))):
      return {}
    task = "Do the notes state this fact? Reply Yes or No."
    prompts = [_chat({"notes": notes, "fact": fact}, task) for notes, fact in distinct]
    return dict(zip(distinct, self.checker.probabilities(prompts, ["Yes", "No"]), strict=True))


def _chat(texts: dict[str, str], task: str) -> Messages:
  return [{"role": "user", "content": f"{quoted(texts)}\n\n{task}"}]
