"""The two forms of the task: what the policy is shown, and how its clauses are found."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rl_lm.recipes.dafny.clauses import Cheat, read_clauses
from rl_lm.recipes.dafny.programs import Program, Specification
from rl_lm.recipes.dafny.tokens import Token, texts, tokenize

_BLOCK = re.compile(r"```[^\n`]*\n(.*?)(?:```|\Z)", re.DOTALL)
_SLOT = re.compile(r"^[ \t]*([0-9]{1,4}):(?![:=|])", re.MULTILINE)


class Form(NamedTuple):
  """How the task is put.

  Attributes:
    instruction: Goes before the program.
    shown: The program as the prompt has it.
    answer: The response that gives these clauses.
    read: The clauses of a response. It raises `Cheat` or `Unreadable`.
  """

  instruction: str
  shown: Callable[[Program], str]
  answer: Callable[[Program, Specification], str]
  read: Callable[[Program, str], Specification]


def code_in(response: str) -> str:
  """Returns the last fenced block, or else the whole response."""
  return [response, *filter(str.strip, _BLOCK.findall(response))][-1]


def _read_whole(program: Program, response: str) -> Specification:
  """Finds the pieces of the given code in order. What lies between them is in the slots."""
  tokens = tokenize(code_in(response))
  words, cuts = texts(tokens), [0, *program.slots, len(program.code)]
  first, *inner, last = (texts(program.code[a:b]) for a, b in itertools.pairwise(cuts))
  place, end = len(first), len(words) - len(last)
  if end < place or words[:place] != first or words[end:] != last:
    raise Cheat("changed code")
  inserted: list[Sequence[Token]] = []
  for piece in inner:
    starts = range(place, end - len(piece) + 1)
    start = next((p for p in starts if words[p : p + len(piece)] == piece), None)
    if start is None:
      raise Cheat("changed code")
    inserted.append(tokens[place:start])
    place = start + len(piece)
  return [read_clauses(slot) for slot in (*inserted, tokens[place:end])]


def _with_numbers(program: Program) -> str:
  return program.text(after={place - 1: f" /*{n}*/" for n, place in enumerate(program.slots, 1)})


def _numbered(program: Program, specification: Specification) -> str:
  lines = (" ".join(map(str, slot)) for slot in specification)
  return "\n".join(f"{number}: {line}" for number, line in enumerate(lines, 1) if line)


def _read_numbered(program: Program, response: str) -> Specification:
  opening, *parts = _SLOT.split(code_in(response))
  if tokenize(opening):
    raise Cheat("text that is not a clause")
  slots = [""] * len(program.slots)
  for number, text in zip(map(int, parts[::2]), parts[1::2], strict=True):
    if not 1 <= number <= len(slots):
      raise Cheat("a slot that the program lacks")
    slots[number - 1] += f"{text}\n"
  return [read_clauses(tokenize(text)) for text in slots]


FORMS = {
  "whole": Form(
    "Add the strongest specification that verifies to the methods and loops of this Dafny program. "
    "Reply with the whole program, and change nothing else.",
    Program.text,
    Program.text,
    _read_whole,
  ),
  "slots": Form(
    "Specify this Dafny program. For each slot, write its number, a colon and its clauses.",
    _with_numbers,
    _numbered,
    _read_numbered,
  ),
}
