"""Decides whether a response reaches the gold answer of a maths problem.

Answers that are plainly marked are found here, in linear time. Anything that needs a parser goes
to math-verify, behind a deadline.
"""

import atexit
import decimal
import re

from rl_lm.errors import UserError
from rl_lm.rewards.verifier import Verifier

_INTEGER = re.compile(r"([-+]?)([0-9]+|[1-9][0-9]{0,2}(?:,[0-9]{3})+)\.?")
# GSM8K's two conventions. Only a number may follow, since "#### " also starts Markdown headings.
_NUMBER_LINE = re.compile(r"(?:####|^A:)[ \t]*+\$?(-?[0-9][0-9,./]*+)[ \t\r]*+$", re.MULTILINE)
_GOLD_LINE = re.compile(r"####|^A:")
_FLOAT_WITH_EXPONENT = re.compile(r"-?[0-9](?:\.[0-9]+)?e[-+][0-9]{2,3}")
_BOX_TOKEN = re.compile(r"\\boxed\s*+\{|\\.|[{}]")

_VERIFIER = Verifier()
atexit.register(_VERIFIER.close)


def plain_integer(text: str) -> str | None:
  """Returns the usual spelling of `025`, `+7` or `1,000`, or None if `text` is anything else."""
  match = _INTEGER.fullmatch(text.strip())
  if not match:
    return None
  digits = match[2].replace(",", "").lstrip("0")  # Kept as text: int() refuses 4,301 digits.
  return match[1].strip("+") + digits if digits else "0"


def _boxes(text: str) -> list[str]:
  r"""Returns the contents of each outermost, closed `\boxed{}`."""
  boxes, depth, start = [], 0, 0
  for token in _BOX_TOKEN.finditer(text):
    if token[0].startswith(r"\boxed"):
      start = start if depth else token.end()
      depth += 1
    elif depth and token[0] in ("{", "}"):
      depth += 1 if token[0] == "{" else -1
      if not depth:
        boxes.append(text[start : token.start()].strip())
  return boxes


def marked_answer(text: str) -> str | None:
  r"""Returns the answer that `text` marks with `#### N`, `A: N` or `\boxed{}`, if any."""
  lines = list(_NUMBER_LINE.finditer(text))
  if lines and lines[-1].start() > text.rfind(r"\boxed"):
    return lines[-1][1]
  boxes = set(_boxes(text))
  if len(boxes) > 1:
    return text  # math-verify reads these as a set, so boxing several guesses does not pay.
  if not boxes:
    return None
  box = boxes.pop()
  return plain_integer(box) or rf"\boxed{{{box}}}"


def gold_answer(gold: str | float) -> str:
  """Returns the final answer of a worked solution, or a bare answer as it is."""
  text = "" if gold is None else str(gold).strip()
  _, *marked = _GOLD_LINE.split(text.rpartition("\n")[2])
  answer = marked_answer(text) or (marked[-1].strip() if marked else text)
  if answer.lower() in ("", "nan"):  # Tables write a missing value as NaN.
    raise UserError("The gold answer is empty. Check data.answer_field and the row.")
  if _FLOAT_WITH_EXPONENT.fullmatch(answer):
    answer = f"{decimal.Decimal(answer):f}"  # In LaTeX, Python's 1e-05 is e minus 5.
  return plain_integer(answer) or answer


def check_math(answer: str, gold: str) -> bool | None:
  """Like `math_correct`, but returns None if `answer` holds no mathematics at all."""
  gold = gold_answer(gold)
  answer = marked_answer(answer) or answer
  integer = plain_integer(answer)
  if integer and plain_integer(gold):
    return integer == gold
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
