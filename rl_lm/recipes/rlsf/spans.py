"""Finds a trace's answer in its text, and the tokens that spell it."""

import bisect
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from rl_lm.rewards.maths import boxes

# Where the answer starts and ends, in characters.
Span: TypeAlias = tuple[int, int]

_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|[\n。]")
_NUMBER = re.compile(r"(?:(?<![0-9A-Za-z)])-)?[0-9]+(?:[.,/][0-9]+)*")
_FORMULA = re.compile(r"[\\^+]|[0-9][a-z]\b")
_ORNAMENTS = " \t\r\n:\uff1a*$,\"'"


def delimited(text: str, opening: str, closing: str) -> Span | None:
  """Returns what lies between the last `opening` and `closing`, or else the end of that line."""
  if (start := text.rfind(opening)) < 0:
    return None
  if opening == closing:  # The last one closes.
    end, start = start, text.rfind(opening, 0, start)
    return _trimmed(text, start + len(opening), end) if start >= 0 else None
  start += len(opening)
  if not closing:
    start = len(text) - len(text[start:].lstrip())
    return _trimmed(text, start, start + len(text[start:].partition("\n")[0].rstrip(". \t\r")))
  end = _closing_brace(text, start) if closing == "}" else text.find(closing, start)
  return _trimmed(text, start, end) if end >= 0 else None


def whole(text: str) -> Span | None:
  """Returns all of a response that is nothing but its answer."""
  return _trimmed(text, 0, len(text))


def matched(text: str, continuation: str) -> Span | None:
  """Returns the last place in `text` that has what the model wrote after the cue.

  That is the continuation's first sentence, or what that boxes, from its last `=` on. If this is
  one number among words, only the number counts, so that the wording has no say in the confidence.
  """
  sentence = _SENTENCE_END.split(continuation.lstrip(_ORNAMENTS))[0]
  if not (answer := next(iter(boxes(sentence)), sentence).rpartition("=")[2].strip(_ORNAMENTS)):
    return None
  if len(numbers := _NUMBER.findall(answer)) == 1 and not _FORMULA.search(answer):
    found = [match for match in _NUMBER.finditer(text) if _plain(match[0]) == _plain(numbers[0])]
  else:
    found = list(re.finditer(_standing_alone(answer), text))
  return found[-1].span() if found else None


def token_span(tokens: Sequence[int], span: Span, decode: Callable[[Sequence[int]], str]) -> slice:
  """Returns the tokens that have any part in these characters of `decode(tokens)`."""
  text = decode(tokens)

  def needed_for(characters: int) -> int:
    def is_enough(count: int) -> bool:
      return decode(tokens[:count]).startswith(text[:characters])

    return bisect.bisect_left(range(len(tokens)), True, key=is_enough)

  start, stop = map(needed_for, span)
  return slice(start - (decode(tokens[:start]) != text[: span[0]]), stop)


def _trimmed(text: str, start: int, end: int) -> Span | None:
  inside = text[start:end]
  start, end = end - len(inside.lstrip()), start + len(inside.rstrip())
  return (start, end) if start < end else None


def _plain(number: str) -> str:
  """Writes 1,000 and 1000.0 alike."""
  number = number.replace(",", "")
  return number.rstrip("0").rstrip(".") if "." in number else number


def _closing_brace(text: str, start: int) -> int:
  depth = 1
  for brace in re.compile(r"\\.|[{}]").finditer(text, start):
    if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
      return brace.start()
  return -1


def _standing_alone(answer: str) -> str:
  """Keeps 2x from matching in 12x, and A in And."""

  def guard(edge: str, of_number: str, of_word: str) -> str:
    return of_number if edge.isdigit() else of_word if edge.isascii() and edge.isalpha() else ""

  before = guard(answer[0], r"(?<![0-9])(?<![0-9][.,])", "(?<![A-Za-z])")
  return before + re.escape(answer) + guard(answer[-1], "(?![.,]?[0-9])", "(?![A-Za-z])")
