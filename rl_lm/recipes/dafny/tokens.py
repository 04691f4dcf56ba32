"""Cuts Dafny source into tokens, and drops its comments."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_TOKEN = re.compile(
  r"""(?P<space>\s+) | (?P<line>//[^\n\r]*) | (?P<block>/\*)
  | "(?:[^"\\\n\r]|\\.)*" | '(?:[^'\\\n\r]|\\u\w{4}|\\U\{\w+\}|\\.)'(?![\w'?])
  | 0x[0-9a-fA-F_]+ | \d[\d_]* | [A-Za-z_][\w'?]*
  | <==> | ==> | <== | == | != | <= | >= | := | :: | :\| | => | && | \|\| | \S""",
  re.VERBOSE | re.ASCII,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Unreadable(ValueError):
  """The text is not Dafny, or not of a kind that can be used."""


class Token(NamedTuple):
  """A word, literal or operator, and the white space `before` it."""

  text: str
  before: str = " "

  @property
  def is_word(self) -> bool:
    return self.text[0].isalpha() or self.text[0] == "_"


def tokenize(source: str) -> list[Token]:
  """Never fails: a character that Dafny does not know is a token of its own."""
  tokens, place, gap = [], 0, ""
  while found := _TOKEN.match(source, place):
    place = found.end()
    if found["block"]:
      place, gap = _comment_end(source, place), gap or " "
    elif found["space"]:
      gap += found[0]
    elif not found["line"]:
      _, breaks, indent = gap.rpartition("\n")
      width = len(indent.expandtabs(2))
      tokens.append(Token(found[0], breaks + " " * (width if breaks else min(width, 1))))
      gap = ""
  return tokens


def _comment_end(source: str, start: int) -> int:
  """Comments nest."""
  depth = 1
  for mark in _COMMENT_MARK.finditer(source, start):
    if not (depth := depth + (1 if mark[0] == "/*" else -1)):
      return mark.end()
  return len(source)


def texts(tokens: Sequence[Token]) -> tuple[str, ...]:
  return tuple(token.text for token in tokens)


def one_line(tokens: Sequence[Token]) -> str:
  return "".join(" " * bool(token.before) + token.text for token in tokens).strip()


def closing(tokens: Sequence[Token], start: int) -> int:
  """Returns the place of the bracket that closes the one at `start`."""
  awaited = []
  for place in range(start, len(tokens)):
    if (text := tokens[place].text) in _CLOSERS:
      awaited.append(_CLOSERS[text])
    elif text in _CLOSERS.values() and text != awaited.pop():
      break
    if not awaited:
      return place
  raise Unreadable("brackets that do not pair up")


def outermost(tokens: Sequence[Token], start: int = 0) -> Iterator[int]:
  """Yields the places that lie in no bracket. A pair of brackets has the place of its opener."""
  place = start
  while place < len(tokens):
    yield place
    if tokens[place].text in _CLOSERS.values():
      raise Unreadable("brackets that do not pair up")
    place = (closing(tokens, place) if tokens[place].text in _CLOSERS else place) + 1
