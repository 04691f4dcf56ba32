"""Reads the letter, or the set of letters, that answers a multiple-choice question."""

import re

from rl_lm.errors import UserError
from rl_lm.rewards.maths import boxes

_DECORATION = re.compile(r"\\text(?:bf)?|[*_`${}]")
_ANNOUNCED = re.compile(r"\banswer(?: is\b:?|:)", re.IGNORECASE)
# A letter alone, or before a mark. That leaves out the first word of "A culture shows...".
_LEADING = re.compile(
  r"\s*+(?:(?i:option|choice) )?[(\[]?([A-Z](?=[.:)\]](?!\w)|[ \t]*+\n)|[A-Za-z](?=[.)\]\s]*+\Z))"
)
# Letters that stand as options, unlike those of "Vitamin A" and "E. coli".
_ANOTHER = re.compile(
  r"(?:\A[.:)\] ]*+|[,;/] ?)([A-Z])(?![\w'+-]|\.? ?\w)"  # C, B
  r"|(?:\n[ \t]*+|\b(?i:or|and|maybe|perhaps|option|choice) )([A-Z])(?![\w'+-]| \w)"  # C or B
  r"|\b([A-Z])[.:] [A-Z0-9]"  # B. Herpes
  r"|(?<![\w(])\(?([A-Z])\)"  # (B)
)
_BRACES = re.compile(r"\{([^{}]*)\}")
_BETWEEN = re.compile(r"""\b(?:and|[Oo]ptions?)\b|[\s,;.&()'"*\\\uff0c\u3001]""")


def read_choice(text: str) -> str | None:
  r"""Returns the letter that `text` boxes, announces with "answer is", or starts with.

  Returns None if there is none, or if the text offers several.
  """
  plain = _DECORATION.sub("", text.replace(r"\boxed", ""))
  *earlier, last = _ANNOUNCED.split(plain)
  boxed = [_only_letter(_DECORATION.sub("", box)) for box in boxes(text)]
  announced = [match[1].upper() for part in earlier[1:] if (match := _LEADING.match(part))]
  final = _only_letter(last)
  if boxed and not (earlier and _LEADING.match(last)):
    final = boxed[-1]
  return final if {final} == {final, *boxed, *announced} else None


def read_choice_set(text: str) -> frozenset[str] | None:
  """Returns the capitals in the last pair of braces. `{}` is the empty set, and None no answer."""
  if not (found := _BRACES.findall(text)):
    return None
  letters = _BETWEEN.sub("", found[-1])
  if letters.casefold() in ("", "none", "\u2205"):
    return frozenset()
  if re.fullmatch("[A-Z]+", letters):
    return frozenset(letters)
  letter = _only_letter(found[-1])  # As in {B. Herpes}.
  return frozenset(letter) if letter and letter in found[-1] else None


def _only_letter(text: str) -> str | None:
  if not (match := _LEADING.match(text)):
    return None
  letter = match[1].upper()
  others = {other[other.lastindex or 0] for other in _ANOTHER.finditer(text[match.end() :])}
  return letter if others <= {letter} else None


def check_choice(answer: str, gold: str) -> bool | None:
  """Compares letters. Which letter an answer gives never depends on the gold one."""
  if (expected := read_choice(gold)) is None:
    raise UserError(
      f"The gold answer {gold[:80]!r} is not an option's letter. Set data.answer_field to the "
      "column of letters, or data.row_function=multiple_choice."
    )
  given = read_choice(answer)
  return None if given is None else given == expected
