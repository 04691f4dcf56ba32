"""Specification clauses, which are all that the policy adds to a program, and their guards."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rl_lm.recipes.dafny.tokens import Token, Unreadable, closing, one_line, outermost, texts

KINDS = frozenset({"requires", "ensures", "invariant", "decreases", "modifies", "reads"})
DECLARATIONS = frozenset(
  {"method", "function", "predicate", "lemma", "constructor", "iterator", "class", "trait"}
  | {"module", "import", "export", "datatype", "codatatype", "newtype", "type", "const"}
)
# `expect` is an assumption to the verifier. `assert` and `calc` may hold blocks of statements.
_NOT_IN_CLAUSES = DECLARATIONS | {
  *("assume", "expect", "assert", "calc", "free", "include", "while", "return", "modify", "print")
}
_LISTS = ("decreases", "modifies", "reads")
_DEEPEST = 10  # Each level of a chain such as `a == (...) == b` doubles Dafny's work.


class Cheat(ValueError):
  """The response does more than specify, or only pretends to."""


class Clause(NamedTuple):
  """A keyword of `KINDS`, and the expression after it."""

  kind: str
  tokens: tuple[Token, ...]

  def __str__(self) -> str:
    return f"{self.kind} {one_line(self.tokens)}"

  @property
  def words(self) -> tuple[str, ...]:
    """The expression, without parentheses round the whole."""
    tokens = self.tokens
    while tokens and tokens[0].text == "(" and closing(tokens, 0) == len(tokens) - 1:
      tokens = tokens[1:-1]
    return texts(tokens)

  @property
  def is_tautology(self) -> bool:
    """Whether it has the form `E == E`."""
    words, half = self.words, len(self.words) // 2
    compares = words[half : half + 1] in (("==",), ("<=",), (">=",), ("<==>",), ("==>",))
    return compares and words[:half] == words[half + 1 :]

  def enclosed(self) -> str:
    """Puts the expression in parentheses, so that Dafny cannot read any of it as code."""
    commas = [p for p in outermost(self.tokens) if self.tokens[p].text == ","]
    cuts = [-1, *(commas if self.kind in _LISTS else ()), len(self.tokens)]
    parts = (self.tokens[start + 1 : end] for start, end in itertools.pairwise(cuts))
    return f"{self.kind} {', '.join(map(_enclosed, parts))}"


def _enclosed(tokens: Sequence[Token]) -> str:
  if texts(tokens[-2:-1]) == ("`",) and tokens[-1].is_word:  # A frame: OBJECT`FIELD.
    return f"({one_line(tokens[:-2]) or 'this'})`{tokens[-1].text}"
  return f"({one_line(tokens)})"


def opens_clause(tokens: Sequence[Token], place: int) -> bool:
  """`f.requires(x)` is an expression."""
  return tokens[place].text in KINDS and (not place or tokens[place - 1].text != ".")


def read_clauses(tokens: Sequence[Token]) -> tuple[Clause, ...]:
  """Splits tokens that should be clauses and nothing else. Dafny itself judges their syntax."""
  if tokens and not opens_clause(tokens, 0):
    raise Cheat("text that is not a clause")
  if reason := next(_more_than_clauses(texts(tokens)), None):
    raise Cheat(reason)
  if any(token.text in ('"', "'") or not token.text[0].isascii() for token in tokens):
    raise Unreadable("a stray character")
  steps = ((word in ("(", "[", "{")) - (word in (")", "]", "}")) for word in texts(tokens))
  if max(itertools.accumulate(steps), default=0) > _DEEPEST:
    raise Unreadable("a clause that is nested too deeply")
  starts = [place for place in outermost(tokens) if opens_clause(tokens, place)]
  clauses = []
  for start, end in itertools.pairwise([*starts, len(tokens)]):
    end -= tokens[end - 1].text == ";"
    clause = Clause(tokens[start].text, tuple(tokens[start + 1 : end]))
    if clause.words.count(";") > clause.words.count("var"):  # Only a let-expression needs one.
      raise Cheat("a statement among the clauses")
    if clause.kind in ("requires", "ensures") and clause.words == ("false",):
      raise Cheat(f"`{clause.kind} false`")
    if clause.kind == "ensures" and clause.words == ("true",):
      raise Cheat("`ensures true`")
    clauses.append(clause)
  return tuple(clauses)


def _more_than_clauses(words: Sequence[str]) -> Iterator[str]:
  for before, word, after in zip(("", *words), words, (*words[1:], ""), strict=False):
    is_attribute = (before, word) == ("{", ":") and after != "trigger"
    if word in _NOT_IN_CLAUSES:
      yield f"`{word}` among the clauses"
    elif is_attribute or (word == "@" and before not in ("old", "fresh", "unchanged")):
      yield "an attribute on a clause"
    elif word == "*" and before in ("decreases", ","):
      yield "`decreases *`"
