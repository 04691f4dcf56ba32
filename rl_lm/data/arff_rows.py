"""Reads Weka's ARFF, dense or sparse. As in CSV every cell stays text, but a missing one is None.

SciPy's reader has neither sparse rows nor strings, and liac-arff has no dates. Both would turn the
answer 025 into 25.0.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from absl import logging

from rl_lm.data import rows
from rl_lm.data.rows import Recognise, Row
from rl_lm.data.streams import read_lines
from rl_lm.errors import UserError, suggest

# Commas and spaces both separate. Only a quote that is never closed matches the last choice.
_TOKEN = re.compile(
  r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|%.*|[{}]|[^\s,{}%'"][^\s,{}%]*|['"]"""
)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|.)")
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", **{sign: sign for sign in "\\'\"%"}}
_NUMERIC = ("numeric", "real", "integer")


class _Attribute(NamedTuple):
  name: str
  is_numeric: bool
  labels: dict[str, None]  # Those of a nominal one, in order.

  @property
  def omitted(self) -> str | None:
    """What a sparse row means by leaving it out. That is not a missing value."""
    return "0" if self.is_numeric else next(iter(self.labels), None)


def read_arff(source: str, recognise: Recognise) -> Iterator[Row]:
  """Yields the rows below `@data`, each with every attribute."""
  attributes: list[_Attribute] = []
  in_data = weighted = False
  for line, text in enumerate(read_lines(source), 1):
    if len(text) > rows.MAX_ROW_SIZE:
      raise rows.too_large(f"{source}:{line}")
    try:
      if not (tokens := _tokens(text)):
        continue
      if not in_data:
        if in_data := _declare(tokens, attributes):
          nominal = {a.name: a.labels for a in attributes if a.labels}
        continue
      if len(tokens) > 3 and (tokens[-3], tokens[-1]) == ("{", "}"):
        if not weighted:
          logging.warning("%s:%d: the weights of rows are ignored.", source, line)
        tokens, weighted = tokens[:-3], True
      fields = _sparse(tokens, attributes) if tokens[0] == "{" else _dense(tokens, attributes)
    except UserError as error:
      raise UserError(f"{source}:{line}: {error}") from None
    yield Row(line, fields, nominal=nominal)
  if not in_data:
    raise UserError(f"{source} has no @data line, so it is not a whole ARFF file.")


def _tokens(text: str) -> list[str]:
  tokens = []
  for match in _TOKEN.finditer(text):
    if match[0] in ("'", '"'):
      raise UserError(r"a quote is not closed. Write one inside a value as \' or \".")
    if not match[0].startswith("%"):
      tokens.append(match[0])
  return tokens


def _text(token: str) -> str:
  def unescaped(match: re.Match[str]) -> str:
    return chr(int(match[1][1:], 16)) if match[1][1:] else _ESCAPED.get(match[1], match[0])

  return _ESCAPE.sub(unescaped, token[1:-1]) if token[0] in "'\"" else token


def _declare(tokens: Sequence[str], attributes: list[_Attribute]) -> bool:
  """Takes note of a line of the header, and returns whether it is the last."""
  keyword, kind = tokens[0].lower(), "".join(tokens[2:3]).lower()
  if keyword == "@relation" or (keyword == "@data" and attributes and len(tokens) == 1):
    return keyword == "@data"
  if keyword != "@attribute" or not kind:
    raise UserError("an ARFF header has lines such as `@attribute age numeric`, and then `@data`.")
  name = _text(tokens[1])
  if any(name == attribute.name for attribute in attributes):
    raise UserError(f"two attributes are named {name!r}. Rename one.")
  is_nominal = kind == "{" and tokens[-1] == "}"
  if not is_nominal and kind not in (*_NUMERIC, "string", "date"):
    raise UserError(
      f"cannot read the type of {name!r}. Use numeric, string, date or {{a, b}} on one line, and "
      "put quotes round a name that has spaces."
    )
  labels = dict.fromkeys(map(_text, tokens[3:-1] if is_nominal else ()))
  attributes.append(_Attribute(name, kind in _NUMERIC, labels))
  return False


def _dense(tokens: Sequence[str], attributes: Sequence[_Attribute]) -> dict[str, str | None]:
  if len(tokens) != len(attributes):
    raise UserError(
      f"the header has {len(attributes)} attributes, but this row has {len(tokens)} values. Write "
      "a missing one as ?, and put quotes round one that holds a space, a comma or %."
    )
  return {a.name: _value(token, a) for token, a in zip(tokens, attributes, strict=True)}


def _sparse(tokens: Sequence[str], attributes: Sequence[_Attribute]) -> dict[str, str | None]:
  given = dict(zip(tokens[1:-1:2], tokens[2:-1:2], strict=False))
  count = len(given)
  fields = {
    a.name: _value(given.pop(str(place)), a) if str(place) in given else a.omitted
    for place, a in enumerate(attributes)
  }
  if given or tokens[-1] != "}" or len(tokens) != 2 * count + 2:
    raise UserError(
      f"write a sparse row as {{0 a, 3 b}}, with each place once, from 0 to {len(attributes) - 1}."
    )
  return fields


def _value(token: str, attribute: _Attribute) -> str | None:
  if token == "?":
    return None
  value, name = _text(token), attribute.name
  if attribute.labels and value not in attribute.labels:
    hint = suggest(value[:60], attribute.labels)
    raise UserError(f"{name!r} is {value!r:.60}, which its @attribute does not list. {hint:.200}")
  if attribute.is_numeric:
    try:
      float(value)
    except ValueError:
      raise UserError(f"{name!r} is numeric, but here it is {value!r:.60}.") from None
  return value
