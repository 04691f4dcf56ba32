"""Two ways to tell which facts the opening and the patient's replies support."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_lm.model.encoder import SentenceEncoder
from rl_lm.recipes.promed.knowledge import Knowledge, sentences
from rl_lm.rewards.judges import Failure, quoted
from rl_lm.types import Messages


@dataclasses.dataclass(frozen=True)
class JudgedCheck:
  """A judge summarises what was told, and says Yes or No to each fact, as in the paper."""

  judge: Any
  summary_tokens: int
  threshold: float

  def __call__(self, states: Sequence[Knowledge]) -> list[list[int] | Failure]:
    notes = self._notes(states)
    claims = [
      {} if isinstance(note, Failure) else {p: (note, fact) for p, fact in _unshown(state)}
      for state, note in zip(states, notes, strict=True)
    ]
    chances = self._chances(list(dict.fromkeys(claim for own in claims for claim in own.values())))
    found: list[list[int] | Failure] = []
    for note, own in zip(notes, claims, strict=True):
      failures = [x for x in (note, *map(chances.get, own.values())) if isinstance(x, Failure)]
      found.append(
        failures[0] if failures else [p for p in own if chances[own[p]][0] > self.threshold]
      )
    return found

  def _notes(self, states: Sequence[Knowledge]) -> list[str | Failure]:
    """Returns the text to check each against. An opening alone needs no summary."""
    texts = ["\n".join(filter(None, [state.case.opening, *state.heard])) for state in states]
    notes: dict[str, str | Failure] = {text: text for text in texts}
    long = list(dict.fromkeys(t for t, state in zip(texts, states, strict=True) if state.heard))
    if long and self.summary_tokens:
      task = "Summarise all that the statements say about the patient. Add nothing."
      prompts = [_chat({"statements": text}, task) for text in long]
      replies = self.judge.generate(prompts, max_new_tokens=self.summary_tokens)
      for text, reply in zip(long, replies, strict=True):
        if isinstance(reply, Failure):
          notes[text] = reply
        elif not reply.truncated:  # A summary that is cut lacks the newest reply most of all.
          notes[text] = reply.text
    return [notes[text] for text in texts]

  def _chances(self, claims: Sequence[tuple[str, str]]) -> dict[tuple[str, str], Any]:
    task = "Do the notes state this fact? Reply Yes or No."
    prompts = [_chat({"notes": notes, "fact": fact}, task) for notes, fact in claims]
    chances = self.judge.probabilities(prompts, ["Yes", "No"]) if prompts else ()
    return dict(zip(claims, chances, strict=True))


@dataclasses.dataclass
class SimilarityCheck:
  """Goes by the cosines of sentence embeddings, for when no model is strong enough to judge.

  The opening supports every fact above `similarity`. A sentence of a reply supports only the
  nearest such fact, as a case's facts may be worded much alike.
  """

  name: str
  similarity: float

  @functools.cached_property
  def encoder(self) -> Any:
    """It is fetched only once it is needed."""
    return SentenceEncoder(self.name, key="information_gain.encoder")

  def __call__(self, states: Sequence[Knowledge]) -> list[set[int]]:
    own = ((*s.case.facts, *sentences(s.case.opening), *s.heard) for s in states)
    texts = list(dict.fromkeys(text for some in own for text in some))
    vectors = self.encoder(texts)
    unit = dict(zip(texts, vectors / np.linalg.norm(vectors, axis=1, keepdims=True), strict=True))
    return [self._supported(state, unit) for state in states]

  def _supported(self, state: Knowledge, unit: dict[str, np.ndarray]) -> set[int]:
    facts, found = np.array([unit[fact] for fact in state.case.facts]), set()
    # An opening that is made of facts states those alone.
    for sentence in () if state.case.shown else sentences(state.case.opening):
      found.update(np.flatnonzero(facts @ unit[sentence] > self.similarity).tolist())
    for cosines in (facts @ unit[sentence] for sentence in state.heard):
      if cosines.max() > self.similarity:
        found.add(int(cosines.argmax()))
    return found


def _unshown(state: Knowledge) -> list[tuple[int, str]]:
  return list(enumerate(state.case.facts))[state.case.shown :]


def _chat(texts: dict[str, str], task: str) -> Messages:
  return [{"role": "user", "content": f"{quoted(texts)}\n\n{task}"}]
