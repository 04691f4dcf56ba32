"""Chooses rows by conditions on their columns, such as `level>=4 and type!=Geometry`."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rl_lm.data.columns import get, is_scalar
from rl_lm.errors import UserError

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_CONDITION = re.compile(r"([^<>=!]+)(<=|>=|!=|==|<|>|=)([^<>=!][^<>=]*)")
# A condition's value may hold the word too, as in `type=Counting and Probability`.
_AND = re.compile(r"\sand\s(?=(?:(?!\sand\s)[^<>=])+[<>=])")
_NUMBER = re.compile(r"(?:[^\W\d]+ )?([-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?)")  # Or `Level 4`.


class Condition(NamedTuple):
  """A column, the test that its value must pass, and the values that an = or != lists."""

  column: str
  holds: Callable[[Any], bool]
  listed: tuple[str, ...] = ()

  def __call__(self, fields: Mapping[str, Any]) -> bool:
    return self.holds(get(fields, self.column))


def parse_filter(text: str) -> list[Condition]:
  """Returns the conditions that `and` joins in `text`."""
  return [_condition(part.strip()) for part in _AND.split(text)] if text.strip() else []


def _condition(text: str) -> Condition:
  if not (match := _CONDITION.fullmatch(text)):
    raise UserError(
      f"data.filter: cannot read {text!r}. Write conditions such as level>=4, level=4|5 or "
      "type!=Geometry, with `and` between them."
    )
  column, sign, wanted = (part.strip() for part in match.groups())
  if sign not in _ORDERS:
    values = tuple(_text(value.strip().strip("'\"")) for value in wanted.split("|"))
    return Condition(column, lambda x: any(equal(x, v) for v in values) != (sign == "!="), values)
  if (limit := _number(wanted)) is None:
    raise UserError(
      f"data.filter: {sign} needs a number, but {text!r} has {wanted!r}. Use = or !=."
    )
  return Condition(column, lambda x: (n := _number(x)) is not None and _ORDERS[sign](n, limit))


def equal(value: Any, wanted: str) -> bool:
  """Whether a row's value is the one that a condition lists."""
  is_bare_number = " " not in wanted and _NUMBER.fullmatch(wanted)
  return _number(value) == float(wanted) if is_bare_number else _text(value) == wanted


def _number(value: Any) -> float | None:
  if isinstance(value, float):
    return value
  match = _NUMBER.fullmatch(_text(value))
  return float(match[1]) if match else None


def _text(value: Any) -> str:
  return str(value).strip().casefold() if is_scalar(value) else ""
