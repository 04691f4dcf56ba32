"""The judge's record: two scores, a verdict, and a rationale on five criteria."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

CRITERIA = ("fluency", "relevance", "accuracy", "reasoning", "safety")
VERDICTS = ("A", "B", "equal")
KEYS = ("score_A", "score_B", "better", "reasoning", "final_verdict")

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_THINK = re.compile(r"<think>(.*)</think>", re.DOTALL)
_ANSWER = re.compile(r"<answer>\[\[(A|B|equal)\]\]</answer>")
_LABEL = re.compile(rf"\b({'|'.join(CRITERIA)})\**:", re.IGNORECASE)
_COLLECTIVE = re.compile(r"\b(both|neither|either|each|the two)\b", re.IGNORECASE)
_COMPARATIVE = re.compile(r"\b(better|worse|more|less|equal(ly)?|same|similar(ly)?)\b", re.I)


@dataclasses.dataclass(frozen=True)
class Record:
  """A JSON object that may or may not be a sound record."""

  fields: Mapping[str, Any]

  @classmethod
  def parse(cls, text: str) -> "Record | None":
    """Returns None unless the whole text, but for a Markdown fence, is one JSON object."""
    fenced = _FENCE.fullmatch(text.strip())
    try:
      fields = json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
      return None
    return cls(fields) if isinstance(fields, dict) else None

  @classmethod
  def of(cls, score_a: int, score_b: int, passages: Mapping[str, str]) -> "Record":
    """Returns the sound record with these scores, and a passage for each criterion."""
    better = _by_scores(score_a, score_b)
    rationale = " ".join(f"{name.capitalize()}: {passages[name]}" for name in CRITERIA)
    texts = f"<think>{rationale}</think>", f"<answer>[[{better}]]</answer>"
    return cls(dict(zip(KEYS, (score_a, score_b, better, *texts), strict=True)))

  def written(self, reasoning_first: bool = False) -> str:
    """Returns the text that the judge is taught to write."""
    ordered = {key: self.fields[key] for key in key_order(reasoning_first)}
    return json.dumps(ordered, ensure_ascii=False)

  @property
  def scores(self) -> tuple[float, float] | None:
    """Both, clipped to 0..10, if both are numbers."""
    a, b = (self.fields.get(key, math.nan) for key in KEYS[:2])
    if not all(type(x) is int or (type(x) is float and math.isfinite(x)) for x in (a, b)):
      return None
    return min(max(a, 0), 10), min(max(b, 0), 10)

  @property
  def verdict(self) -> str | None:
    """`better`, if that is a verdict and agrees with the scores."""
    better = self.fields.get("better")
    return better if self.scores and better == _by_scores(*self.scores) else None

  @property
  def format_share(self) -> float:
    """R_fmt, from 0.2 for any object to 1 for a sound one."""
    fields, better = self.fields, self.fields.get("better")
    whole = all(type(fields.get(key)) is int and 0 <= fields[key] <= 10 for key in KEYS[:2])
    tag = _ANSWER.fullmatch(self._text("final_verdict"))
    checks = (
      whole and better in VERDICTS,
      bool(_THINK.fullmatch(self._text("reasoning"))),
      bool(tag),
      bool(tag and tag[1] == better),
    )
    return (4 + 4 * (fields.keys() == set(KEYS)) + 3 * sum(checks)) / 20

  @property
  def passages(self) -> dict[str, str]:
    """What follows each criterion's label, such as `Safety:`, up to the next label."""
    _, *pieces = _LABEL.split(re.sub("</?think>", "", self._text("reasoning")))
    labelled = zip(pieces[::2], pieces[1::2], strict=True)
    return {name.lower(): text for name, text in reversed([*labelled]) if re.search(r"\w", text)}

  @property
  def is_sound(self) -> bool:
    """Whether it is fit to be taught: well formed, consistent, and on all five criteria."""
    return self.format_share == 1 and bool(self.verdict) and len(self.passages) == len(CRITERIA)

  def _text(self, key: str) -> str:
    return value.strip() if isinstance(value := self.fields.get(key), str) else ""


def key_order(reasoning_first: bool) -> tuple[str, ...]:
  """The paper's order, or one in which the rationale can inform the verdict."""
  return (KEYS[3], *KEYS[:3], KEYS[4]) if reasoning_first else KEYS


def compares(passage: str) -> bool:
  """Whether it names both responses, or speaks of them together with a comparative."""
  names_both = all(re.search(rf"\b{slot}\b", passage) for slot in "AB")
  return names_both or bool(_COLLECTIVE.search(passage) and _COMPARATIVE.search(passage))


def _by_scores(a: float, b: float) -> str:
  return "A" if a > b else "B" if b > a else "equal"
