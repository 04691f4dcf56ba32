"""A rule table: which overall grade follows from the grades of the dimensions."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.data.columns import is_scalar
from rl_lm.data.files import read_file
from rl_lm.data.rows import Row
from rl_lm.errors import UserError

SECTION = "graded_rows"
ANY, OR = "*", "|"


class Rule(NamedTuple):
  """A row of the table: the grades that it covers in each dimension, and what follows from them."""

  cells: tuple[tuple[str, ...], ...]
  verdict: str
  place: int | str = 0


@dataclasses.dataclass(frozen=True, eq=False)
class RuleTable:
  """Gives exactly one overall grade to each combination of grades.

  Attributes:
    grades: Those of each dimension by its name, and last those of the overall grade.
    rules: Rules that overlap agree.
    summary: The rules in words, for a prompt.
  """

  grades: Mapping[str, tuple[str, ...]]
  rules: Sequence[Rule]
  summary: str

  @property
  def dimensions(self) -> list[str]:
    return list(self.grades)[:-1]

  @property
  def overall(self) -> str:
    return list(self.grades)[-1]

  def grade(self, name: str, value: Any) -> str | None:
    """Returns the table's spelling of a grade of `name`, or None if `value` is none."""
    text = as_grade(value).casefold()
    return next((grade for grade in self.grades[name] if grade.casefold() == text), None)

  def matching(self, known: Mapping[str, str]) -> list[Rule]:
    """Returns the rules that agree with these grades, narrowed to them."""
    given, found = [known.get(name) for name in self.dimensions], []
    for cells, verdict, place in self.rules:
      pairs = list(zip(given, cells, strict=True))
      if known.get(self.overall, verdict) == verdict and all(g in (None, *c) for g, c in pairs):
        found.append(Rule(tuple((g,) if g else cell for g, cell in pairs), verdict, place))
    return found

  def possible(self, known: Mapping[str, str]) -> dict[str, list[str]]:
    """Returns, by name, the grades that can go with the known ones. None can if they conflict."""
    rows = [(*rule.cells, (rule.verdict,)) for rule in self.matching(known)]
    return {
      name: [grade for grade in grades if any(grade in row[column] for row in rows)]
      for column, (name, grades) in enumerate(self.grades.items())
    }


def table_of(config: ConfigDict) -> RuleTable:
  """Returns the table that `graded_rows.rules` names."""
  return load_table(options_of(config, SECTION).get("rules", ""))


def load_table(path: str = "") -> RuleTable:
  """Reads and checks a file. With no path, returns the paper's table."""
  if not path:
    return _papers_table()
  if not os.path.isfile(path := os.path.expanduser(path)):
    raise UserError(f"{SECTION}.rules: there is no file {path}. Check the path.")
  # Its columns have names of the user's own, so the first row of several is taken for the header.
  if not (rows := list(read_file(path, lambda names: 2 * (len(list(names)) > 1)))):
    raise UserError(f"{path} has no rules. Under the header, give a row for each.")
  names = _names(path, rows)
  written = [[_cell(path, row, name) for name in names] for row in rows]
  grades = {
    name: _grades(path, name, column)
    for name, column in zip(names, zip(*written, strict=True), strict=True)
  }
  rules, lines = [], []
  for row, (*cells, verdict) in zip(rows, written, strict=True):
    if len(verdict) != 1:
      raise UserError(f"{path}:{row.place}: the last column, {names[-1]!r}, must be one grade.")
    named = list(zip(names, cells, strict=False))
    rules.append(Rule(tuple(cell or grades[name] for name, cell in named), verdict[0], row.place))
    conditions = " and ".join(f"{name} is {' or '.join(cell)}" for name, cell in named if cell)
    lines.append(f"If {conditions}, {names[-1]} is {verdict[0]}.")
  table = RuleTable(grades, rules, "\n".join(lines))
  _check(path, table, rules, {})
  return table


def as_grade(value: Any) -> str:
  """pandas writes 2.0 for 2 in a column that has a blank."""
  whole, point, zeros = (text := str(value).strip()).partition(".")
  return whole if point and whole.lstrip("-").isdecimal() and not zeros.strip("0") else text


def in_words(grades: Mapping[str, str]) -> str:
  """Returns text such as `category 2, attribute 3`."""
  return ", ".join(f"{name} {grade}" for name, grade in grades.items())


@functools.cache
def _papers_table() -> RuleTable:
  scale = tuple("1234")
  return RuleTable(
    dict.fromkeys(("category", "attribute", "relevance"), scale),
    [Rule(((c,), (a,)), min(c, a)) for c, a in itertools.product(scale, scale)],
    "1 is irrelevant, 2 a mismatch, 3 related and 4 excellent. Relevance is the lower of category "
    "and attribute.",
  )


def _names(path: str, rows: Sequence[Row]) -> list[str]:
  names = list(dict.fromkeys(name for row in rows for name in row.fields))
  if len(names) < 2:
    raise UserError(f"{path} needs a column for each dimension, and a last for the overall grade.")
  folded = [name.casefold() for name in names]
  for name in names:
    if not name or name != name.strip("*# \t") or set(name) & set(":\r\n"):
      raise UserError(
        f"{path}: a response could not begin a line with {name!r}. Rename that column."
      )
    if folded.count(name.casefold()) > 1:
      raise UserError(f"{path}: two columns are named {name!r}, but for case. Rename one.")
  return names


def _cell(path: str, row: Row, name: str) -> tuple[str, ...]:
  """Returns the grades that it lists, which for `*` are none."""
  value = row.fields.get(name)
  items = value if isinstance(value, list) else str(value).split(OR) if is_scalar(value) else []
  grades = tuple(dict.fromkeys(map(as_grade, items)))
  if grades == (ANY,):
    return ()
  if not grades or any(g != g.strip("* ").rstrip(".") or len(g.splitlines()) != 1 for g in grades):
    raise UserError(
      f"{path}:{row.place}: {name!r} is {value!r:.40}. Give a grade, several with {OR} between "
      f"them, or {ANY} for any. A grade is one line, and does not end in a full stop."
    )
  return grades


def _grades(path: str, name: str, cells: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
  grades = tuple(dict.fromkeys(itertools.chain(*cells)))
  if len(grades) < 2:
    raise UserError(
      f"{path}: the column {name!r} names fewer than two grades, and {ANY} stands only for those "
      f"that it names. List them all somewhere, as in low{OR}high."
    )
  for first, second in itertools.combinations(grades, 2):
    if first.casefold() == second.casefold():
      raise UserError(f"{path}: {name!r} has both {first!r} and {second!r}. Spell it one way.")
  return tuple(sorted(grades, key=int)) if all(map(str.isdecimal, grades)) else grades


def _check(path: str, table: RuleTable, rules: Sequence[Rule], chosen: dict[str, str]) -> None:
  """Checks the combinations that begin with `chosen`, given the rules that cover that much."""
  depth, rest = len(chosen), table.dimensions[len(chosen) :]
  if not rules:
    example = chosen | {name: table.grades[name][0] for name in rest}
    raise UserError(f"{path} has a hole: no rule covers {in_words(example)}. Add one.")
  rival = next((rule for rule in rules if rule.verdict != rules[0].verdict), None)
  if rival and not rest:
    raise UserError(
      f"{path} contradicts itself: for {in_words(chosen)}, line {rules[0].place} gives "
      f"{table.overall} {rules[0].verdict} and line {rival.place} gives {rival.verdict}. The order "
      "of rules decides nothing, so narrow one of them."
    )
  sizes = [len(table.grades[name]) for name in rest]
  if rival or not any(list(map(len, rule.cells[depth:])) == sizes for rule in rules):
    for grade in table.grades[rest[0]]:
      _check(path, table, [r for r in rules if grade in r.cells[depth]], chosen | {rest[0]: grade})
