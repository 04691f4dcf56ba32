"""How a response is divided into steps and critiques."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.options import from_options
from rl_lm.types import Example

SEPARATOR = "\n\n"
_BLANK_LINE = re.compile(r"\n[^\S\n]*+\n")
_PARAGRAPH = re.compile(rf"{_BLANK_LINE.pattern}|\n(?=\d+\. )")
_DISPLAY = re.compile(
  r"(?s)(?<!\\)\\\[.{0,2000}?\\\]|\$\$.{0,2000}?\$\$|\\begin(\{[a-z*]+\}).{0,2000}?\\end\1"
)
_KEPT = "\uffff"  # No text has this character. It stands for a line break within a formula.
_ANSWER_LINE = re.compile(r"\s*(?:####|A:)[^\n]*")


class Step(NamedTuple):
  """One step of a response.

  Attributes:
    text: Its reasoning. A critique that follows no reasoning is a step with none.
    critique: The offsets at which its critique starts and ends, tags included. Without a
      critique, both are the end of the reasoning.
    verdict: 1 for right, 0 for wrong, or None if it has no well-formed critique.
  """

  text: str
  critique: tuple[int, int]
  verdict: int | None = None


@dataclasses.dataclass(frozen=True)
class Markup:
  """The config's section `markup`: a critique's four tags, and the words that turn them off."""

  critic: str = "<critic>"
  score: str = "<score>"
  score_end: str = "</score>"
  critic_end: str = "</critic>"
  compact_flag: str = "Write no critiques."

  def __post_init__(self) -> None:
    tags = self.critic, self.score, self.critic_end
    if any(a in b for i, a in enumerate(tags) for j, b in enumerate(tags) if i != j):
      raise UserError(
        f"markup.critic, markup.score and markup.critic_end are {tags}. None may be empty or a "
        "part of another."
      )
    if not self.compact_flag.strip():
      raise UserError("markup.compact_flag is empty, so a prompt could not choose the mode.")

  @classmethod
  def of(cls, config: ConfigDict | None) -> "Markup":
    """Returns the config's markup, or the default one."""
    return from_options(cls, "markup", options_of(config, "markup") if config else {})

  def steps(self, text: str) -> list[Step]:
    """Reads a response. A step ends at a blank line or at its critique."""
    steps, done = [], 0
    for start, end in self._critiques(text):
      before = _paragraphs(text, done, start)
      reasoning = before.pop().text if before else ""
      verdict = self.verdict(text[start:end]) if reasoning else None
      steps += [*before, Step(reasoning, (start, end), verdict)]
      done = end
    return steps + _paragraphs(text, done, len(text))

  def verdict(self, critique: str) -> int | None:
    """Returns the verdict of a critique that has its tags, a justification and one score."""
    body = critique.removeprefix(self.critic)
    justification, _, rest = body.removesuffix(self.critic_end).partition(self.score)
    found = re.fullmatch(rf"\s*+([01])\s*+{re.escape(self.score_end)}\s*+", rest)
    closed = body.endswith(self.critic_end)
    return int(found[1]) if found and closed and justification.strip() else None

  def reasoning(self, text: str) -> str:
    """Returns the response without its critiques, whether or not they are well formed."""
    edges = [0, *(edge for span in self._critiques(text) for edge in span), len(text)]
    pieces = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    if len(pieces) == 1:
      return text
    return SEPARATOR.join(piece.strip("\n") for piece in pieces if piece.strip())

  def opened(self, step: str) -> str:
    """Returns a step with the tag that opens its critique."""
    return f"{step}\n{self.critic}"

  def write(self, steps: Sequence[str], critiques: Sequence[tuple[str, int]]) -> str:
    """Returns the response in which each step has its justification and verdict."""
    # The spaces keep a tag and a word from sharing a token.
    return SEPARATOR.join(
      f"{self.opened(step)} {why} {self.score}{verdict}{self.score_end}{self.critic_end}"
      for step, (why, verdict) in zip(steps, critiques, strict=True)
    )

  def compact(self, example: Example) -> Example:
    """Returns the example with the flag after its prompt, or after its last user message."""
    flag, prompt = SEPARATOR + self.compact_flag, example.prompt
    if isinstance(prompt, str):
      return dataclasses.replace(example, prompt=prompt + flag)
    messages = [dict(message) for message in prompt]
    ([m for m in messages if m["role"] == "user"] or messages)[-1]["content"] += flag
    return dataclasses.replace(example, prompt=messages)

  def _critiques(self, text: str) -> Iterator[tuple[int, int]]:
    """One that is never closed runs to the next blank line, the next critique or the end."""
    starts = [match.start() for match in re.finditer(re.escape(self.critic), text)]
    for start, limit in zip(starts, [*starts[1:], len(text)], strict=False):
      if (close := text.find(self.critic_end, start, limit)) >= 0:
        yield start, close + len(self.critic_end)
      else:
        blank = _BLANK_LINE.search(text, start, limit)
        yield start, blank.start() if blank else limit


def split_steps(solution: str) -> list[str]:
  """Splits a solution at its blank lines and numbered items, or at its lines if it has none.

  A displayed formula, a line without words or numbers, and a last line such as `#### 18`, which
  only marks the answer, each join the step before them.
  """
  solution = _DISPLAY.sub(lambda found: found[0].replace("\n", _KEPT), solution.strip())
  steps: list[str] = []
  pieces = _PARAGRAPH.split(solution) if _BLANK_LINE.search(solution) else solution.split("\n")
  for place, piece in enumerate(pieces := [p.strip() for p in pieces if p.strip()], 1):
    marks_answer = place == len(pieces) and _ANSWER_LINE.fullmatch(piece)
    if steps and (marks_answer or _DISPLAY.match(piece) or not any(map(str.isalnum, piece))):
      steps[-1] += f"\n{piece}"
    else:
      steps.append(piece)
  return [as_one_step(step.replace(_KEPT, "\n")) for step in steps]


def as_one_step(text: str) -> str:
  """Removes the blank lines, which would end a step."""
  return "\n".join(line for line in text.strip().split("\n") if line.strip())


def _paragraphs(text: str, start: int, stop: int) -> list[Step]:
  steps = []
  for end in [*(match.start() for match in _BLANK_LINE.finditer(text, start, stop)), stop]:
    if reasoning := text[start:end].strip():
      steps.append(Step(reasoning, (end, end)))
    start = end
  return steps
