"""The row function that keeps the programs which verify, and strips their specifications."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.data.rows import OddRow
from rl_lm.errors import RunError, UserError, choose
from rl_lm.options import check_at_least
from rl_lm.recipes.dafny.forms import FORMS
from rl_lm.recipes.dafny.grading import Grade, Rung, grade_references
from rl_lm.recipes.dafny.programs import Program, read_program
from rl_lm.recipes.dafny.tokens import Unreadable, texts
from rl_lm.recipes.dafny.translation import Translator
from rl_lm.recipes.dafny.verifier import Verifier, verifier_of
from rl_lm.training.progress import progress_bar

_COLUMNS = ("program", "ground_truth", "dafny", "code")
_PART = 512


class DafnyPrograms:
  """Makes a row's reference into a `prompt`, and an `answer` for the supervised stage.

  Args:
    form: `whole`, in which the policy writes the program again, or `slots`, for its clauses alone.
    field: The column of Dafny programs. By default the first of `_COLUMNS` that the row has.
    python_field: The column of Python, which the `translator` makes into Dafny where there is none.
    rounds: How often the translator may repair a program.
    worded: Whether the form's instruction goes before the program.
    max_characters: A longer reference is dropped before the verifier sees it; 0 sets no limit.
    config: Has the sections `verifier` and `translator`.
  """

  writes_prompt = True

  def __init__(
    self,
    *,
    form: str = "whole",
    field: str = "",
    python_field: str = "python",
    rounds: int = 10,
    worded: bool = True,
    max_characters: int = 0,
    config: ConfigDict,
  ) -> None:
    check_at_least(0, "dafny_programs", rounds=rounds, max_characters=max_characters)
    self._name, self._form = form, choose("dafny_programs.form", form, FORMS)
    self._columns, self._python = (field,) if field else _COLUMNS, python_field
    self._worded, self._longest, self._rounds, self._config = worded, max_characters, rounds, config
    self._translated: dict[str, str] = {}
    self._faults: dict[str, str] = {}

  def recognise(self, names: Iterable[str]) -> int:
    return len({*self._columns, self._python}.intersection(names))

  def split_key(self, row: Mapping[str, Any]) -> str:
    """Rows with the same code share a split, whatever their layout and clauses."""
    source = _text(row, self._columns)
    try:
      return " ".join(texts(read_program(source).code))
    except Unreadable:
      return source or _text(row, [self._python])

  def look_ahead(self, rows: Sequence[Mapping[str, Any]]) -> None:
    """Translates and verifies a file's programs together. A task's are right by construction."""
    self._translated, self._faults = hosts.on_first(lambda: self._curate(rows))

  def __call__(self, row: Mapping[str, Any]) -> dict[str, Any]:
    program, form = self._reference(row), self._form
    if fault := self._faults.get(self._source(row)):
      raise OddRow(fault)
    return {
      **row,
      "prompt": f"{form.instruction}\n\n" * self._worded + form.shown(program),
      "answer": form.answer(program, program.specification),
      "program": program.text(program.specification),
      "form": self._name,
    }

  def _curate(self, rows: Sequence[Mapping[str, Any]]) -> tuple[dict[str, str], dict[str, str]]:
    verifier = verifier_of(self._config)
    python = [_text(row, [self._python]) for row in rows if not _text(row, self._columns)]
    if python := list(dict.fromkeys(filter(None, python))):
      self._translated = Translator(self._config, verifier, self._rounds)(python)
    programs = {}
    for row in rows:
      try:
        programs[self._source(row)] = self._reference(row)
      except OddRow:
        continue
    if not programs and not any(_text(row, [*self._columns, self._python]) for row in rows):
      raise UserError(
        f"No row has Dafny in {' or '.join(self._columns)}, or Python in {self._python}. Set "
        f"dafny_programs.field or .python_field to one of: {', '.join(rows[0])}."
      )
    faults: dict[str, str] = {}
    remaining = iter(programs.items())
    with progress_bar("verifying references", len(programs), transient=True) as bar:
      while part := dict(itertools.islice(remaining, _PART)):
        grades = zip(part, grade_references(verifier, list(part.values())), strict=True)
        faults |= {source: _reason(g, verifier) for source, g in grades if g.rung != Rung.STRONG}
        bar.update(len(part))
    return self._translated, faults

  def _source(self, row: Mapping[str, Any]) -> str:
    return _text(row, self._columns) or self._translated.get(_text(row, [self._python]), "")

  def _reference(self, row: Mapping[str, Any]) -> Program:
    if not (source := self._source(row)):
      tried = _text(row, [self._python]) in self._translated
      raise OddRow("Python of which no translation verified" if tried else "no program")
    if 0 < self._longest < len(source):
      raise OddRow("a program longer than dafny_programs.max_characters")
    try:
      return read_program(source)
    except Unreadable as fault:
      raise OddRow(str(fault)) from None


def _reason(found: Grade, verifier: Verifier) -> str:
  dafny = f"Dafny {verifier.checker.dafny.version}"
  if found.rung is None:
    raise RunError(f"{dafny} has stopped working. {found.why}")
  if found.gave_up:
    return f"a program on which {dafny} crashes, or passes a limit such as verifier.seconds"
  return {
    Rung.REFUSED: "a precondition that nothing meets",
    Rung.MALFORMED: f"a program that {dafny} cannot parse or type-check",
    Rung.VALID: f"a program that {dafny} does not verify",
    Rung.VERIFIED: f"a contract that {dafny} cannot prove from itself",
  }[found.rung]


def _text(row: Mapping[str, Any], columns: Sequence[str]) -> str:
  return next((x for x in map(row.get, columns) if isinstance(x, str) and x.strip()), "")
