"""A Dafny program as fixed code, with slots for the clauses of its methods and their loops."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from rl_lm.recipes.dafny.clauses import (
  DECLARATIONS,
  KINDS,
  Cheat,
  Clause,
  opens_clause,
  read_clauses,
)
from rl_lm.recipes.dafny.tokens import Token, Unreadable, closing, outermost, texts, tokenize

# The clauses of each slot, in the order of the text.
Specification: TypeAlias = Sequence[Sequence[Clause]]

_BEFORE_AN_OPERAND = KINDS | {"in", "if", "then", "else", "while", "multiset", "iset", "to"}
# Those that are known to switch no check off.
_ATTRIBUTES = {
  *("trigger", "induction", "opaque", "fuel", "nowarn", "tailrecursion", "autocontracts", "test"),
  *("autotriggers", "nativeType", "vcs_split_on_every_assert", "isolate_assertions"),
}
_WITH_BODIES = ("method", "lemma", "function", "predicate", "constructor", "while", "for")


class Method(NamedTuple):
  """Where a method lies in `Program.code`: its `name`, and the braces of its body."""

  name: int
  body: int
  end: int
  slot: int


@dataclasses.dataclass(frozen=True)
class Program:
  """A reference program. Functions, lemmas and constructors keep their clauses, as part of `code`.

  Attributes:
    code: Its tokens without the slots' clauses.
    slots: For each slot, the place in `code` of the brace that its clauses go before.
    methods: Those that have a slot.
    specification: The reference's own clauses.
  """

  code: Sequence[Token]
  slots: Sequence[int]
  methods: Sequence[Method]
  specification: Specification

  def text(
    self,
    specification: Specification = (),
    show: Callable[[Clause], str] = str,
    after: Mapping[int, str] = {},
    span: range | None = None,
  ) -> str:
    """Writes the code, or a `span` of it, with these clauses and with text `after` some tokens."""
    clauses, indent = dict(zip(self.slots, specification, strict=False)), "\n"
    pieces: list[str] = []
    for place in span or range(len(self.code)):
      text, before = self.code[place]
      if clauses.get(place):
        before = "".join(f"{indent}  {show(clause)}" for clause in clauses[place]) + indent
      elif before.startswith("\n"):
        indent = before
      pieces += before, text, after.get(place, "")
    return "".join(pieces).strip()


@functools.lru_cache(maxsize=4096)
def read_program(source: str) -> Program:
  """Raises `Unreadable` for a reference that is of no use, with what it has."""
  tokens = tokenize(source)
  list(outermost(tokens))
  words = texts(tokens)
  if _is_unchecked(words):
    raise Unreadable("an assumption, an `include`, or an attribute that may switch a check off")
  code: list[Token] = []
  slots: list[int] = []
  names, specification, done = {}, [], 0
  for keyword, body in _slots(tokens):
    first = next(p for p in outermost(tokens, keyword) if p == body or opens_clause(tokens, p))
    if words[keyword] == "method":
      name = next(p for p in outermost(tokens, keyword + 1) if words[p] != "{")
      names[len(slots)] = len(code) + name - done
    code += tokens[done:first]
    slots.append(len(code))
    try:
      specification.append(read_clauses(tokens[first:body]))
    except Cheat as cheat:
      raise Unreadable(str(cheat)) from None
    done = body
  code += tokens[done:]
  methods = [Method(name, slots[s], closing(code, slots[s]), s) for s, name in names.items()]
  if not promises_anything(specification):
    raise Unreadable("no postcondition on any method")
  return Program(code, slots, methods, specification)


def promises_anything(specification: Specification) -> bool:
  return any(c.kind == "ensures" and not c.is_tautology for slot in specification for c in slot)


def _is_unchecked(words: tuple[str, ...]) -> bool:
  for place, word in enumerate(words):
    pair, rest = words[place : place + 2], words[place + 2 : place + 5]
    if pair == ("{", ":") and rest[0] not in _ATTRIBUTES and rest != ("verify", "true", "}"):
      return True
    if word in ("assume", "expect", "include", "free") or pair == ("decreases", "*"):
      return True
    if word == "@" and words[place - 1] not in ("old", "fresh", "unchanged"):
      return True
  return False


def _slots(tokens: Sequence[Token]) -> Iterator[tuple[int, int]]:
  """Yields the place of each method's or loop's keyword, and of the brace that opens its body."""
  method_end = read_to = 0
  for place, (text, _) in enumerate(tokens):
    if place >= read_to and text in _WITH_BODIES and texts(tokens[place - 1 : place]) != ("by",):
      read_to = _body(tokens, place)
      if text == "method":
        method_end = closing(tokens, read_to)
      if place < method_end:
        yield place, read_to


def _body(tokens: Sequence[Token], keyword: int) -> int:
  """A brace opens a set where an operand is due, and otherwise the body."""
  operand_due, matches = tokens[keyword].text == "while", 0
  in_signature = tokens[keyword].text not in ("while", "for")
  keyword += texts(tokens[keyword + 1 : keyword + 2]) == ("method",)  # As in `function method`.
  for place in outermost(tokens, keyword + 1):
    token, following = tokens[place], texts(tokens[place + 1 : place + 2])
    if token.text in DECLARATIONS or token.text == "}":
      break
    in_signature &= token.text not in KINDS
    if token.text == "{":
      if following == (":",):  # An attribute.
        continue
      if in_signature or (not matches if following == ("case",) else not operand_due):
        return place
      operand_due = False
    elif token.text == "*":  # Where an operand is due, it is one.
      operand_due = not operand_due
    elif token.is_word:
      operand_due, matches = token.text in _BEFORE_AN_OPERAND, matches + (token.text == "match")
    elif token.text != "|":  # It opens a length where an operand is due, or else closes one.
      operand_due = not (token.text[0].isdigit() or token.text[0] in "([;\"'")
  raise Unreadable("a declaration or loop that has no body")
