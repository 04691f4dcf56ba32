"""The process that runs math-verify. It is started as a script and imports nothing of rl_lm.

It reads `[answer, gold, seconds]` as JSON lines and replies twice to each: whether the gold is
readable, then the verdict. The first reply tells the parent which text to blame for a stall.
"""

import contextlib
import functools
import json
import logging
import os
import re
import resource
import signal
import sys
from typing import Any

_MEMORY_BYTES = 2 << 30
_NOISE = 1e-100  # What SymPy may leave of an expression that is exactly 0.

_DELIMITER = re.compile(r"(?<!\\)\$|(?<!\\)\\[(\[]|\\boxed")
_LATEX_TEXT = re.compile(r"\\(?:text[a-z]*|mbox|mathrm)\s*\{[^{}]*\}")
_WORD = re.compile(r"(?<!\S)(?:[^\W\d_]{3,}(?![^\s.,:;!?])|[^\W\d_]{2}:?\s+\w)")
_EMPHASIS = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])|(?<!\S)\*(?=[-$\d])")
_NEGATIVE_PRICE = re.compile(r"(?<!\S)-\\?\$(?=\d)")
_LOOSE_LATEX = re.compile(r"(?<!\S)(\S*?\\[a-z]+\S*?)(?=[.,]?(?:\s|\Z))")
# math-verify prefers a number soon after any "answer", as in "To answer this, take 16 eggs".
# Matches that word unless maths follows at once or it labels a short last line.
_PASSING_MENTION = re.compile(
  r"answer(?![\s:]*(?:is[\s:]*)?[-\d$\\]|:\s*[^\n]{0,100}\Z)", re.IGNORECASE
)
# A last line such as "The answer is (-1, 6)", of which math-verify would read one number.
_STATED_FORMULA = re.compile(
  r"answer(?: is|:)[\s:]*+(?!-?[\d.,]++(?:\s|[^\w\s]*\Z))([^\n$]{1,100})\Z", re.IGNORECASE
)


@functools.lru_cache(maxsize=1024)  # A vote compares each answer with many others.
def _parse(text: str) -> list[Any]:
  """Returns math-verify's readings of a bare expression, or of the answer that prose ends on."""
  import math_verify

  text = _NEGATIVE_PRICE.sub("-", _EMPHASIS.sub("", text)).strip()
  stated = not _DELIMITER.search(text.rpartition("\n")[2]) and _STATED_FORMULA.search(text)
  if stated and r"\boxed" not in text and not re.search(r"(?<![\\a-z])[a-z]{2}|\.\s", stated[1]):
    text = stated[1]
  has_words = len(text.split()) > 1 and _WORD.search(_LATEX_TEXT.sub("", text))
  several_lines = "\n" in text and not text.startswith(r"\begin")
  if not _DELIMITER.search(text):
    # Without delimiters, 2\sqrt{3} would be read as 2.
    prose = has_words or several_lines
    text = _LOOSE_LATEX.sub(r"$\1$", text) if prose else f"$${text.removesuffix('.')}$$"
  text = _PASSING_MENTION.sub("", text).replace(r"\$", "")
  return math_verify.parse(text, parsing_timeout=None)


@functools.lru_cache(maxsize=1024)
def _parse_gold(gold: str) -> list[Any]:
  readings = _parse(gold)
  if any(not isinstance(reading, str) for reading in readings):
    return readings
  return readings if any(c.isalnum() for c in gold) else []  # What SymPy lacks is compared as text.


def _small_and_apart(*values: Any) -> bool:
  """math-verify compares to six decimal places, so to it all tiny numbers are equal."""
  if not all(getattr(value, "is_number", False) for value in values):
    return False
  try:
    first, second = (value.doit().evalf() for value in values)
    largest = max(abs(first), abs(second))
    return bool(largest < 0.01 and abs(first - second) > max(largest / 1e4, _NOISE))
  except (TypeError, ValueError, ArithmeticError):  # It has no value, or none that can be ordered.
    return False


def _equal(expected: list[Any], readings: list[Any]) -> bool:
  import math_verify

  equal = math_verify.verify(expected, readings, timeout_seconds=None)
  return bool(equal) and not _small_and_apart(expected[0], readings[0])


def _verdict(answer: str, gold: str) -> bool | None:
  from math_verify.grader import get_pct_val

  readings = _parse(answer)
  if not readings:
    return None
  expected = _parse_gold(gold)
  if _equal(expected, readings):
    return True
  # math-verify takes 12% for 12, but not 12.5% for 12.5.
  first, second = (get_pct_val(found[0]) for found in (expected, readings))
  if (first is None) == (second is None):
    return False
  return _equal(expected, [second]) if first is None else _equal([first], readings)


def main() -> None:
  """Serves requests until the parent closes the pipe, or dies."""
  replies = os.fdopen(os.dup(1), "w")
  os.dup2(2, 1)  # A library's stray print must not pass for a reply.
  logging.disable()

  def reply(value: Any) -> None:
    print(json.dumps(value), file=replies, flush=True)

  with contextlib.suppress(ValueError, OSError):  # Already lower, or macOS, which refuses.
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
  # The kernel enforces the deadline, so it holds inside C code and after the parent has gone.
  signal.signal(signal.SIGPROF, signal.SIG_DFL)
  signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])

  # math-verify hides its own failures as "no answer". This finds them, and pays for the imports.
  if not _verdict(r"So it is $\frac{(x+1)^2-1}{x+2} + 1$.", "x+1"):
    sys.exit("math-verify rejects a right answer; reinstall it and antlr4-python3-runtime")
  reply("ready")

  for line in sys.stdin:
    answer, gold, seconds = json.loads(line)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    readable = bool(_parse_gold(gold))
    reply(readable)
    if readable:
      signal.setitimer(signal.ITIMER_PROF, seconds)
      reply(_verdict(answer, gold))
    signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
  main()
