"""Rewrites the ways in which people and spreadsheets type mathematics as the LaTeX they mean."""

import decimal
import re
import unicodedata

_FULL_WIDTH = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_FRACTIONS = {
  ord(sign): r"\frac{" + unicodedata.normalize("NFKC", sign).replace("\u2044", "}{") + "}"
  for sign in "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅛⅜⅝⅞"
}
_SIGNS = {**_FULL_WIDTH, **_FRACTIONS, 0x2212: "-", **dict.fromkeys(map(ord, "€£¥"), "")}
_REWRITES = [
  (re.compile(pattern), replacement)
  for pattern, replacement in (
    (r"(?<![^\s{($=])\u2013(?=\d)", "-"),
    (r"(?<=\d)(?:[\u00a0\u2009\u202f]|\\,)(?=\d{3}(?!\d))", ""),
    (r"√(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"\\fbox(?=\s*+\{)", r"\\boxed"),
    (r"\\boxed +(\d+)", r"\\boxed{\1}"),
    (r"\\boxed\s*+\{\s*+\}", ""),  # As in "Put the answer in \boxed{}".
  )
]

_INTEGER = re.compile(r"([-+]?)([0-9]+|[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?: [0-9]{3})+))(?:\.0*)?")
# In LaTeX, 2e-1 is twice e less 1. Only forms that a program would print count as floats.
_FLOAT_WITH_EXPONENT = re.compile(
  r"-?(?:[0-9](?:e[0-9]{1,3}|e[-+][0-9]{2,3})|(?:1|[0-9]+\.[0-9]+)e[-+]?[0-9]{1,3})", re.IGNORECASE
)


def usual_notation(text: str) -> str:
  """Returns `text` with its signs, digits and boxes spelled in the one way that is parsed."""
  text = text.translate(_SIGNS)
  for pattern, replacement in _REWRITES:
    text = pattern.sub(replacement, text)
  return text


def plain_integer(text: str) -> str | None:
  """Returns the usual spelling of `025`, `+7`, `1,000` or `3.0`, or None for anything else."""
  match = _INTEGER.fullmatch(text.strip())
  if not match:
    return None
  digits = re.sub("[, ]", "", match[2]).lstrip("0")  # Kept as text: int() refuses 4,301 digits.
  return match[1].strip("+") + digits if digits else "0"


def plain_number(text: str) -> str | None:
  """Like `plain_integer`, but also writes out `1e-05` and `1.5E+03`."""
  if _FLOAT_WITH_EXPONENT.fullmatch(text := text.strip()):
    written_out = f"{decimal.Decimal(text):f}"
    return plain_integer(written_out) or written_out
  return plain_integer(text)
