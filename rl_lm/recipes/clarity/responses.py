"""Takes a response apart: its format, its lines on the options, and what a judge may see of it."""

import itertools
import re
from collections.abc import Sequence

from rl_lm.errors import UserError
from rl_lm.types import Example

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_FORMAT = re.compile(
  r"\s*<think>.*</think>\s*<answer>[^{}]*\{[^{}]*\}[^{}]*</answer>\s*", re.DOTALL
)
# "A.", "(A)", "- **A**:" or "Option A is", but not the first word of "A culture shows".
_LABEL = re.compile(
  r"[\s*#>-]*+(?:(?i:option|choice|statement) \(?([A-Z])\b|\(?([A-Z])\**[.:)])[\s*.:)]*+"
)
_SUMMING_UP = re.compile(
  r"\b(?:in (?:summary|conclusion|short)|to (?:sum up|summari[sz]e|conclude)|final answer|"
  r"(?:summary|conclusion)\W{0,2}:)|^\W{0,4}(?:therefore|thus|hence|so|overall)\b",
  re.IGNORECASE | re.MULTILINE,
)
# A set in braces, or words such as "the answer is C" and "I choose A and B".
_ANNOUNCEMENT = re.compile(
  r"\{[A-Z\s,\\]*\}|(?i:\b(?:(?:answers?|options?|choices?|statements?|ones)\W{0,2}"
  r"(?: is| are| would be| must be|:)|I(?: will)? (?:choose|pick|select))\W{0,6}(?:options? )?)"
  r"(?:[A-Z]+\b|none\b)|\b[A-Z],? (?:and|&) [A-Z] are\b"
)
_SENTENCE_END = re.compile(r"(?<=[^A-Z][.!?])[ \t]+")


def letters_of(example: Example) -> list[str]:
  """Returns the letters of a question's options."""
  if not isinstance(options := example.fields.get("options"), dict) or "stem" not in example.fields:
    raise UserError(
      f"{example.id} has no lettered `options` and `stem`. Set data.row_function=option_sets."
    )
  return list(options)


def is_formatted(text: str) -> bool:
  """Whether it is a think block, then an answer block with one pair of braces."""
  return all(text.count(tag) == 1 for tag in _TAGS) and bool(_FORMAT.fullmatch(text))


def is_structured(text: str, letters: Sequence[str]) -> bool:
  """Whether the think block has a line on each option, in order and with no other between."""
  return _end_of_option_lines(_thinking(text).splitlines(), letters) is not None


def reasoning_of(text: str, letters: Sequence[str]) -> str:
  """Returns the think block without its conclusion, or anything else that announces an answer."""
  lines = _thinking(text).splitlines()
  if (end := _end_of_option_lines(lines, letters)) is None:
    # The last paragraph goes, unless it is the only one or brings up another option.
    firsts = {_label(line): place for place, line in reversed(list(enumerate(lines)))}
    last = max((firsts[letter] for letter in letters if letter in firsts), default=0)
    end = max((p for p in range(last, len(lines)) if not lines[p].strip()), default=len(lines))
  else:
    last = end - 1
  head, tail = lines[:last], "\n".join(lines[last:end])
  if summing_up := _SUMMING_UP.search(tail, 1):
    tail = tail[: summing_up.start()]
  return "\n".join(map(_without_announcements, [*head, *tail.splitlines()])).strip()


def passages_of(reasoning: str, letters: Sequence[str]) -> dict[str, str]:
  """Returns what is said of each option, from its label to the next. Some may be missing."""
  passages: dict[str, str] = {}
  letter = None
  for line in reasoning.splitlines():
    if (label := _label(line)) and label in letters:
      letter, line = label, _LABEL.sub("", line, count=1)
    if letter:
      passages[letter] = f"{passages.get(letter, '')} {line}".strip()
  return {letter: passage for letter, passage in passages.items() if passage}


def _thinking(text: str) -> str:
  before, closed, _ = text.partition("</think>")
  return before.partition("<think>")[2].partition("<answer>")[0].strip() if closed else ""


def _label(line: str) -> str | None:
  return match[1] or match[2] if (match := _LABEL.match(line)) else None


def _end_of_option_lines(lines: Sequence[str], letters: Sequence[str]) -> int | None:
  places = [place for place, line in enumerate(lines) if line.strip()]
  labels = [_label(lines[p]) if _LABEL.sub("", lines[p], count=1) else None for p in places]
  for start in range(len(places)):
    if labels[start : start + len(letters)] == list(letters):
      return places[start + len(letters) - 1] + 1
  return None


def _without_announcements(line: str) -> str:
  """Cuts at the sentence that has one. In an option's first, only at the announcement itself."""
  label = match[0] if (match := _LABEL.match(line)) else ""
  sentences = _SENTENCE_END.split(line[len(label) :])
  kept = list(itertools.takewhile(lambda s: not _ANNOUNCEMENT.search(s), sentences))
  if label and not kept:
    kept = _ANNOUNCEMENT.split(sentences[0])[:1]
  return (label + " ".join(kept)).rstrip()
