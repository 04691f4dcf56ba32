"""Reads rows with gold grades, and checks them against the rule table."""

import functools
import hashlib
import random
from collections.abc import Mapping
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from rl_lm.data.columns import PLACEHOLDER, PROMPT_FIELDS, fold_name, get, is_blank
from rl_lm.data.rows import OddRow, Row
from rl_lm.data.values import read_prompt
from rl_lm.errors import UserError, suggest
from rl_lm.options import check_at_least
from rl_lm.recipes.taosr_agrl import esci, wording
from rl_lm.recipes.taosr_agrl.rules import SECTION, RuleTable, as_grade, in_words, load_table
from rl_lm.types import Example, Messages

_GOLD = "gold_grades"
_OVERALL_COLUMNS = (esci.LABEL, "answer", "label")
_ABSENT = object()


class GradedRows:
  """A row function. It gives a row its `prompt`, `answer`, `gold_grades` and `demonstration`.

  Args:
    config: Has `data.prompt_field` and `data.answer_field`.
    rules: The file of the rule table. Empty means the paper's.
    columns: Gold columns that are not named as in the table, such as `category=kind`. With
      `category=`, there is none.
    labels: Gold labels that are not spelt as in the table, such as `E=good, I=bad`.
    drop_broken: Whether a row whose gold grades break the table is dropped, rather than refused.
    instruct: Whether the prompt is followed by the rules and the form of a response.
    products: For ESCI's official layout, the file of products.
    item_characters: How much of an ESCI product's text is shown. 0 is all.
  """

  def __init__(
    self,
    *,
    config: ConfigDict,
    rules: str = "",
    columns: str = "",
    labels: str = "",
    drop_broken: bool = False,
    instruct: bool = True,
    products: str = "",
    item_characters: int = 600,
  ) -> None:
    self._table = table = load_table(rules)
    self._columns = _pairs("columns", columns)
    self._labels = {label.casefold(): grade for label, grade in _pairs("labels", labels).items()}
    for name in self._columns.keys() - table.grades.keys():
      raise UserError(
        f"{SECTION}.columns: the table has no {name!r}. {suggest(name, table.grades)}"
      )
    check_at_least(0, SECTION, item_characters=item_characters)
    self._prompt_field, self._answer_field = config.data.prompt_field, config.data.answer_field
    if self._answer_field:
      self._columns.setdefault(table.overall, self._answer_field)
    self._instruction = wording.instruction(table) if instruct else ""
    self._esci_prompt = functools.partial(esci.prompt, products=products, limit=item_characters)
    self._drop_broken, self._is_first = drop_broken, True
    self._allowed = functools.cache(
      lambda known: (table.matching(dict(known)), table.possible(dict(known)))
    )
    # In every row, so that a resume notices a changed table as it does changed data.
    self._digest = hashlib.sha256(repr((table.grades, table.rules)).encode()).hexdigest()[:8]

  def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
    table = self._table
    known = {name: grade for name in table.grades if (grade := self._gold(row, name))}
    if self._is_first:
      self._is_first = False
      self._warn_of_missing_columns(row)
      self._warn_of_unused_columns(row)
    rules, possible = self._allowed(tuple(known.items()))
    if not rules:
      raise OddRow("gold grades that break the rules") if self._drop_broken else self._broken(known)
    prompt, answer, shown = self._prompt(row), None, None
    if len(possible[table.overall]) == 1:
      # Grades that the row lacks are drawn from those that fit, so that the form can be taught.
      draws = random.Random(ascii(prompt))
      cells, answer, _ = draws.choice(rules)
      grades = [*map(draws.choice, cells), answer]
      shown = wording.write(table, dict(zip(table.grades, grades, strict=True)))
    if self._instruction:
      prompt = wording.followed_by(prompt, self._instruction)
    return {
      **row,
      **dict.fromkeys(["prompt", self._prompt_field or "prompt"], prompt),
      **dict.fromkeys(["answer", self._answer_field or "answer"], answer),
      _GOLD: possible,
      "demonstration": shown,
      "rule_table": self._digest,
    }

  def _gold(self, row: dict[str, Any], name: str) -> str | None:
    table, column = self._table, self._columns.get(name, name)
    if name == table.overall and name not in self._columns:
      usual = (name, *_OVERALL_COLUMNS)
      column = next((n for n in usual if _value(row, n) is not _ABSENT), name)
    if not column:
      return None
    if (value := _value(row, column)) is _ABSENT and name in self._columns:
      raise UserError(f"there is no column {column!r}. {suggest(column, row)}")
    if value is _ABSENT or is_blank(value):
      return None
    label = as_grade(value).casefold()
    usual_labels = esci.GRADES if column == esci.LABEL else {}
    for spelling in filter(None, [self._labels.get(label), label, usual_labels.get(label)]):
      if grade := table.grade(name, spelling):
        return grade
    raise UserError(
      f"{column!r} is {value!r:.40}, but the grades of {name} are {', '.join(table.grades[name])}. "
      f"Translate it with {SECTION}.labels, name another column with {SECTION}.columns, or give "
      f"your own table as {SECTION}.rules."
    )

  def _warn_of_missing_columns(self, row: dict[str, Any]) -> None:
    """A column under another name would otherwise pass for missing gold. ESCI has none."""
    unnamed = (name for name in self._table.dimensions if name not in self._columns)
    missing = [name for name in unnamed if _value(row, name) is _ABSENT]
    if missing and _value(row, esci.LABEL) is _ABSENT:
      logging.warning(
        "The first row has no column %s. In such rows, any grade counts as right that the rules "
        "allow beside the other gold grades. If the column has another name, set %s.columns.",
        *(" or ".join(map(repr, missing)), SECTION),
      )

  def _warn_of_unused_columns(self, row: dict[str, Any]) -> None:
    """The item may be in one of them, and the model would grade without seeing it."""
    if self._prompt_field or (shown := _usual_prompt(row)) in ("", "prompt", "messages"):
      return
    known = [shown, *self._table.grades, *self._columns.values(), *_OVERALL_COLUMNS]
    used = set(map(fold_name, [*known, *(esci.COLUMNS if shown == "query" else ())]))
    if unused := [name for name in row if fold_name(name) not in used]:
      logging.warning(
        "The prompt leaves out the columns %s. To show them, set data.prompt_field to a template "
        "such as '{%s} {%s}'.",
        *(", ".join(map(repr, unused)), shown, unused[0]),
      )

  def _broken(self, known: Mapping[str, str]) -> UserError:
    overall = self._table.overall
    parts = {name: grade for name, grade in known.items() if name != overall}
    return UserError(
      f"its gold grades break the rule table: {in_words(parts)} gives {overall} "
      f"{' or '.join(self._table.possible(parts)[overall])}, but the row has {known[overall]}. "
      f"Mend the row or the table, or set {SECTION}.drop_broken=true."
    )

  def _prompt(self, row: dict[str, Any]) -> str | Messages:
    field = self._prompt_field or _usual_prompt(row)
    if not field:
      raise UserError(f"set data.prompt_field to a template of its columns: {', '.join(row)}.")
    if field == "query" and not self._prompt_field:
      return self._esci_prompt({fold_name(name): value for name, value in row.items()})
    values = {name: _value(row, name) for name in PLACEHOLDER.findall(field) or [field]}
    for name in (name for name, value in values.items() if value is _ABSENT):
      raise UserError(f"data.prompt_field names {name!r}, which it lacks. {suggest(name, row)}")
    return read_prompt(Row(0, values), field)


def gold_of(example: Example) -> Mapping[str, list[str]]:
  """Returns, by name, the gold grade or, where the row has none, those that fit its others."""
  return example.fields[_GOLD]


def telling(table: RuleTable, example: Example) -> dict[str, list[str]]:
  """Returns the part of the gold that rules some grade out, which is what a hint can state."""
  return {n: gold for n, gold in gold_of(example).items() if len(gold) < len(table.grades[n])}


def check_rows_are_graded(config: ConfigDict) -> None:
  """Refuses a config whose rows would have no gold grades."""
  if config.data.row_function != SECTION:
    raise UserError(
      f"Rule-aware rewards, hints and figures need data.row_function={SECTION}, but it is "
      f"{config.data.row_function!r}. Start from --config=taosr_agrl."
    )


def _usual_prompt(row: dict[str, Any]) -> str:
  return next((name for name in PROMPT_FIELDS if _value(row, name) is not _ABSENT), "")


def _value(row: dict[str, Any], name: str) -> Any:
  """Finds a column as the readers do, in any case."""
  spelled = name if name in row else _spellings(tuple(row)).get(fold_name(name), name)
  return get(row, spelled, _ABSENT)


@functools.lru_cache(maxsize=64)
def _spellings(columns: tuple[str, ...]) -> dict[str, str]:
  return {fold_name(column): column for column in columns}


def _pairs(option: str, text: str) -> dict[str, str]:
  pairs = [[side.strip() for side in item.split("=")] for item in text.split(",") if item.strip()]
  if not all(len(pair) == 2 and pair[0] for pair in pairs):
    raise UserError(f"{SECTION}.{option} is {text!r}, but must be pairs such as 'a=b, c=d'.")
  return {name: value for name, value in pairs}
