"""Two ways to tell whether the patient's statements support a fact."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from rl_lm.rewards.judges import Failure, quoted
from rl_lm.types import Messages

_Statements: TypeAlias = tuple[str, ...]
_Claims: TypeAlias = Sequence[tuple[_Statements, str]]
# Pairs of statements and a fact -> whether they support it.
Check: TypeAlias = Callable[[_Claims], Sequence[bool | Failure]]


@dataclasses.dataclass(frozen=True)
class JudgedCheck:
  """A judge summarises the statements, and says Yes or No to each fact, as in the paper."""

  judge: Any
  summary_tokens: int
  threshold: float

  def __call__(self, claims: _Claims) -> list[bool | Failure]:
    notes = self._notes([statements for statements, _ in claims])
    task = "Do the notes state this fact? Reply Yes or No."
    prompts = [
      _chat({"notes": notes[statements], "fact": fact}, task)
      for statements, fact in claims
      if not isinstance(notes[statements], Failure)
    ]
    chances = iter(self.judge.probabilities(prompts, ["Yes", "No"]) if prompts else ())
    found = (notes[s] if isinstance(notes[s], Failure) else next(chances) for s, _ in claims)
    return [x if isinstance(x, Failure) else bool(x[0] > self.threshold) for x in found]

  def _notes(self, heard: Sequence[_Statements]) -> dict[_Statements, Any]:
    """Returns the text to check against, or a `Failure`. One statement needs no summary."""
    notes: dict[_Statements, Any] = {texts: "\n".join(texts) for texts in heard}
    if long := [texts for texts in notes if len(texts) > 1 and self.summary_tokens]:
      task = "Summarise all that the statements say about the patient. Add nothing."
      prompts = [_chat({"statements": notes[texts]}, task) for texts in long]
      replies = self.judge.generate(prompts, max_new_tokens=self.summary_tokens)
      for texts, reply in zip(long, replies, strict=True):
        if isinstance(reply, Failure):
          notes[texts] = reply
        elif not reply.truncated:  # A summary that is cut lacks the newest reply most of all.
          notes[texts] = reply.text
    return notes


@dataclasses.dataclass(frozen=True)
class SimilarityCheck:
  """A fact is supported if its cosine with a sentence of the statements is above `similarity`."""

  embed: Callable[[Sequence[str]], np.ndarray]
  similarity: float

  def __call__(self, claims: _Claims) -> list[bool]:
    split = [(re.split(r"(?<=[.!?])\s+|\n+", "\n".join(said)), fact) for said, fact in claims]
    texts = list(dict.fromkeys(text for said, fact in split for text in (*said, fact)))
    vectors = self.embed(texts)
    unit = dict(zip(texts, vectors / np.linalg.norm(vectors, axis=1, keepdims=True), strict=True))
    return [any(unit[s] @ unit[fact] > self.similarity for s in said) for said, fact in split]


def _chat(texts: dict[str, str], task: str) -> Messages:
  return [{"role": "user", "content": f"{quoted(texts)}\n\n{task}"}]
