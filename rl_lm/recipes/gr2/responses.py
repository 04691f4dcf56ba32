"""The form of a response: `{"reason":"...","ranking":[2,1,3]}`."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

RANKING = '"ranking"'
_LAST_LIST = re.compile(r'(?s).*"ranking"\s*:\s*\[([^\]]*)')


class Ranking(NamedTuple):
  """All the candidates' numbers in their new order, and whether the response gave just that."""

  order: list[int]
  well_formed: bool

  @property
  def copies(self) -> bool:
    """Whether it is a sound response that changes nothing."""
    return self.well_formed and self.order == sorted(self.order)


def written(reason: str, order: Sequence[int]) -> str:
  """Returns a response."""
  return json.dumps({"reason": reason, "ranking": order}, ensure_ascii=False, separators=(",", ":"))


def read(text: str, count: int) -> Ranking:
  """Reads a response to `count` candidates. With no list in it, their order stays as it was."""
  try:
    whole = json.loads(text.rpartition("</think>")[2])
  except (ValueError, RecursionError):
    whole = None
  match whole:
    case {"reason": str(), "ranking": list(given)}:
      order = repaired(given, count)
      return Ranking(order, repr(order) == repr(given))  # To Python, true and 1.0 equal 1.
  found = _LAST_LIST.match(text)
  return Ranking(repaired(numbers_in(found[1]) if found else [], count), False)


def repaired(given: Iterable[Any], count: int) -> list[int]:
  """Drops unknown and repeated entries, and appends the missing ones in their incoming order."""
  known = [number for number in given if type(number) is int and 1 <= number <= count]
  return list(dict.fromkeys([*known, *range(1, count + 1)]))


def numbers_in(text: str) -> list[int]:
  """Returns the short whole numbers in a text, in order."""
  return [int(number) for number in re.findall(r"(?<![\d_])\d{1,6}(?!\d)", text, re.ASCII)]
