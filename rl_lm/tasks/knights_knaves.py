"""Knights and Knaves puzzles: a generator, an exact solver and an answer checker.

Each person makes one statement, which is true exactly when that person is a knight. Statements are
drawn as in Xie et al. (arXiv 2410.23123). The mix of two easy puzzles to one hard follows Mohamadi
et al. (arXiv 2511.11500); taking easy as depth 2 and hard as depth 3 or 4 is our choice.
"""

import functools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from rl_lm.data.splits import split_of
from rl_lm.errors import UserError
from rl_lm.tasks.problem import Problem

# ("knight" | "knave", person), ("not", p) or ("and" | "or" | "implies" | "iff", p, q).
Statement: TypeAlias = tuple[Any, ...]

NAMES = (
  *("Ava", "Ben", "Cora", "Dan", "Ella", "Finn", "Gina", "Hugo"),
  *("Iris", "Jack", "Kate", "Leo", "Mia", "Noah", "Olga", "Paul"),
)

_ROLES = ("knave", "knight")  # Indexed by whether the person tells the truth.
_WORDING = {
  "not": "it is false that {}",
  "and": "{} and {}",
  "or": "{} or {}",
  "implies": "if {} then {}",
  "iff": "{} if and only if {}",
}
_KINDS = ("leaf", *_WORDING)
_DEPTHS = (2, 2, 2, 2, 3, 4)
_PROMPT = """\
Everyone on an island is either a knight, who always tells the truth, or a knave, who always lies. \
When they speak, "P or Q" is false only when both parts are false, and "if P then Q" is false only \
when P is true and Q is false. You meet {people}.

{speeches}

Who is a knight and who is a knave? Answer in this form, with knight or knave in place of each ROLE:
{form}"""

# The last group catches hedges such as "a knight or a knave".
_CLAIM = re.compile(
  r"\b(\w+)\s+is\s+a\s+(knight|knave)\b(?:\s*(?:/|or|and)\s*(?:a\s+)?(knight|knave)\b)?"
)


def puzzles(level: int, split: str, rng: random.Random) -> Iterator[Problem]:
  """Yields the split's puzzles for `level` people, without end. Each has exactly one solution."""
  seen: set[str] = set()
  while True:
    depth = rng.choice(_DEPTHS)
    statements, solution = _draw_puzzle(level, depth, rng)
    key = repr(statements)  # Has no names, so a renamed puzzle is neither new nor in another split.
    if split_of(key) != split or key in seen:
      continue
    seen.add(key)
    names = rng.sample(NAMES, level)
    yield Problem(
      write_prompt(statements, names),
      _list_roles(names, [_ROLES[knight] for knight in solution]),
      {"difficulty": "easy" if depth == 2 else "hard", "depth": depth},
    )


def solve(statements: Sequence[Statement]) -> list[tuple[bool, ...]]:
  """Returns every assignment (True for a knight) that fits one statement per person.

  All 2**n assignments are tried at once: bit k of an integer is a truth value under assignment k.
  """
  knights = _knight_tables(len(statements))
  fits = (1 << 2 ** len(statements)) - 1
  for speaker, statement in zip(knights, statements, strict=True):
    fits &= ~(speaker ^ _truth_table(statement, knights))
  solutions = []
  while fits:
    assignment = fits.bit_length() - 1
    solutions.append(tuple(bool(assignment >> person & 1) for person in range(len(statements))))
    fits ^= 1 << assignment
  return solutions


def write_prompt(statements: Sequence[Statement], names: Sequence[str]) -> str:
  """Returns the puzzle in English, with the form that the answer should take."""
  speeches = []
  for name, statement in zip(names, statements, strict=True):
    words = _english(statement, names)
    speeches.append(f'{name} says: "{words[0].upper()}{words[1:]}."')
  return _PROMPT.format(
    people=f"{', '.join(names[:-1])} and {names[-1]}",
    speeches="\n".join(speeches),
    form=_list_roles(names, ["ROLE"] * len(names)),
  )


def check_roles(answer: str, gold: str) -> bool | None:
  """Returns whether `answer` gives everyone in `gold` the right role, or None if it is malformed.

  Both are read as claims "NAME is a knight" or "NAME is a knave", whatever their order, case,
  numbering or Markdown emphasis. Omitting someone, or giving them both roles, is malformed.
  """
  expected, given = _read_roles(gold), _read_roles(answer)
  if not expected:
    raise UserError(
      f"The gold answer {gold[:80]!r} gives nobody a role. Set data.answer_field to a column "
      "with text such as 'Ava is a knight, and Ben is a knave'."
    )
  if any(len(given.get(name, ())) != 1 for name in expected):
    return None
  return all(given[name] == role for name, role in expected.items())


def _read_roles(text: str) -> dict[str, set[str]]:
  roles: dict[str, set[str]] = {}
  for name, role, hedge in _CLAIM.findall(re.sub(r"[*_`]", "", text).casefold()):
    roles.setdefault(name, set()).update((role, hedge or role))
  return roles


def _list_roles(names: Sequence[str], roles: Sequence[str]) -> str:
  pairs = enumerate(zip(names, roles, strict=True), start=1)
  return "\n".join(f"({number}) {name} is a {role}" for number, (name, role) in pairs)


def _draw_puzzle(
  people: int, depth: int, rng: random.Random
) -> tuple[list[Statement], tuple[bool, ...]]:
  """Returns statements, the deepest of which has this depth, and their only solution."""
  while True:
    statements = [_draw_statement(speaker, people, depth, rng) for speaker in range(people)]
    solutions = solve(statements)
    if len(solutions) == 1 and any(_depth(statement) == depth for statement in statements):
      return statements, solutions[0]


def _draw_statement(speaker: int, people: int, depth: int, rng: random.Random) -> Statement:
  """Redraws "I am a knave", which nobody can say, and a connective with the same part twice."""
  kind = "leaf" if depth == 1 else rng.choice(_KINDS)
  if kind == "leaf":
    while True:
      person, knight = divmod(rng.randrange(2 * people), 2)
      if knight or person != speaker:
        return _ROLES[knight], person
  first = _draw_statement(speaker, people, depth - 1, rng)
  if kind == "not":
    return kind, first
  while True:
    second = _draw_statement(speaker, people, depth - 1, rng)
    if second != first:
      return kind, first, second


def _depth(statement: Statement) -> int:
  return 1 if statement[0] in _ROLES else 1 + max(map(_depth, statement[1:]))


@functools.cache
def _knight_tables(people: int) -> tuple[int, ...]:
  """Returns, for each person, the assignments under which that person is a knight."""
  return tuple(sum(1 << k for k in range(2**people) if k >> person & 1) for person in range(people))


def _truth_table(statement: Statement, knights: Sequence[int]) -> int:
  match statement:
    case "knight", person:
      return knights[person]
    case "knave", person:
      return ~knights[person]
    case "not", p:
      return ~_truth_table(p, knights)
    case "and", p, q:
      return _truth_table(p, knights) & _truth_table(q, knights)
    case "or", p, q:
      return _truth_table(p, knights) | _truth_table(q, knights)
    case "implies", p, q:
      return ~_truth_table(p, knights) | _truth_table(q, knights)
    case "iff", p, q:
      return ~(_truth_table(p, knights) ^ _truth_table(q, knights))
  raise ValueError(f"Not a statement: {statement!r}")


def _english(statement: Statement, names: Sequence[str], nested: bool = False) -> str:
  """Brackets every compound part, so that a statement can be read in only one way."""
  kind, *parts = statement
  if kind in _ROLES:
    return f"{names[parts[0]]} is a {kind}"
  words = _WORDING[kind].format(*(_english(part, names, nested=True) for part in parts))
  return f"({words})" if nested else words
