"""Decides whether a response reaches the gold answer of a maths problem.

Answers that are plainly marked are found here, in linear time. Anything that needs a parser goes
to math-verify, behind a deadline.
"""

import atexit
import re

from rl_lm.errors import UserError
from rl_lm.rewards.notation import plain_integer, plain_number, usual_notation
from rl_lm.rewards.verifier import Verifier

# GSM8K's two conventions. Only a number may follow, since "#### " also starts Markdown headings.
_NUMBER_LINE = re.compile(r"(?:####|^A:)[ \t]*+\$?(-?[0-9][0-9,./]*+)[ \t\r]*+$", re.MULTILINE)
_LATEX_LINE = re.compile(r"####[ \t]*+(-?\\[^\n#]*+)\s*+\Z")
_GOLD_LINE = re.compile(r"####|^A:")
_BOX_TOKEN = re.compile(r"\\boxed\s*+\{|\\.|[{}]")
_ESCAPE = re.compile(r"\\.")
# JSON reads "\frac" and "\boxed", typed with one backslash, as control characters.
_EATEN_BACKSLASH = re.compile(r"\frac|\x08oxed|\x08egin")
_MISSING = ("", "nan", "n/a", "null")  # How tables write a missing value.
_IN_A_BASE = re.compile(r"(?:\\boxed\{)?-?[0-9]+_\{?([0-9]+)\}*")
_CHOICE = re.compile(r"(?:\\text(?:bf)?\{)?\(?([A-J])\)?\}?")
_STATED_CHOICE = re.compile(r"[Aa]nswer(?: is|:)[\s:*]*+\(?([A-J])\)?[\s*.]*+\Z")

_VERIFIER = Verifier()
atexit.register(_VERIFIER.close)


def _without_full_stop(text: str) -> str:
  return text if text.endswith(r"\right.") else text.removesuffix(".").rstrip()


def boxes(text: str) -> list[str]:
  r"""Returns the contents of each outermost, closed `\boxed{}`."""
  found, depth, start = [], 0, 0
  for token in _BOX_TOKEN.finditer(text):
    if token[0].startswith(r"\boxed"):
      start = start if depth else token.end()
      depth += 1
    elif depth and token[0] in ("{", "}"):
      depth += 1 if token[0] == "{" else -1
      if not depth:
        found.append(text[start : token.start()].strip())
  return found


def marked_answer(text: str) -> str | None:
  r"""Returns the answer that `text` marks with `#### N`, `A: N` or `\boxed{}`, if any."""
  lines = list(_NUMBER_LINE.finditer(text))
  if lines and lines[-1].start() > text.rfind(r"\boxed"):
    return lines[-1][1]
  boxed = set(boxes(text))
  if not boxed and (line := _LATEX_LINE.search(text)):
    boxed = {line[1].strip()}
  if len(boxed) > 1:
    return text  # math-verify reads these as a set, so boxing several guesses does not pay.
  if not boxed:
    return None
  box = _without_full_stop(boxed.pop())
  return plain_number(box) or rf"\boxed{{{box}}}"


def gold_answer(gold: str | float) -> str:
  """Returns the final answer of a worked solution, or a bare answer as it is."""
  typed = "" if gold is None else str(gold)
  text = usual_notation(typed).strip()
  _, *marked = _GOLD_LINE.split(text.rpartition("\n")[2])
  answer = marked_answer(text) or (marked[-1].strip() if marked else text)
  answer = _without_full_stop(answer)
  if answer.lower() in _MISSING:
    raise UserError(
      f"The gold answer is missing ({typed!r:.80}). Check data.answer_field and the row."
    )
  unescaped = _ESCAPE.sub("", answer)
  if unescaped.count("{") != unescaped.count("}") or _EATEN_BACKSLASH.match(typed):
    raise UserError(
      f"The gold answer {typed[:80]!r} has lost a brace or a backslash. Mend the row."
    )
  return plain_number(answer) or answer


def is_whole_gold(gold: str) -> bool:
  """Whether a gold answer is neither missing nor cut short. Quick enough for every row."""
  balanced = gold.count("{") == gold.count("}")
  if balanced and gold.strip().lower() not in _MISSING and not _EATEN_BACKSLASH.match(gold):
    return True
  try:
    return bool(gold_answer(gold))  # The odd brace may be escaped, or outside the final answer.
  except UserError:
    return False


def check_math(answer: str, gold: str) -> bool | None:
  """Like `math_correct`, but returns None if `answer` holds no mathematics at all."""
  gold, answer = gold_answer(gold), usual_notation(answer).strip()
  answer = marked_answer(answer) or plain_number(answer) or answer
  if (integer := plain_integer(answer)) and plain_integer(gold):
    return integer == plain_integer(gold)
  # math-verify ignores a number's base, and finds no letter or word outside a formula.
  if len({match[1] for text in (answer, gold) if (match := _IN_A_BASE.fullmatch(text))}) > 1:
    return False
  if (choice := _CHOICE.fullmatch(gold)) and (stated := _STATED_CHOICE.search(answer)):
    return stated[1] == choice[1]
  if len(gold) > 1 and gold.isalpha() and answer.casefold() == gold.casefold():
    return True
  return _VERIFIER.verify(integer or answer, gold)


def math_correct(completion: str, gold: str) -> bool:
  r"""Returns whether the completion's final answer equals the gold answer.

  Safe to call from any thread. An answer that takes over 5 s of processor time is wrong.

  Args:
    completion: A bare answer, or prose that ends on one.
    gold: A bare answer, or a solution that ends in `#### N` or holds `\boxed{}`.

  Raises:
    UserError: The gold answer cannot be read.
    VerifierError: The worker process is broken.
  """
  return bool(check_math(completion, gold))
