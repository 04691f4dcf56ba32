"""Writes a table's rows as prompts: a clause for each feature, then a question about the target."""

import collections
import dataclasses
import decimal
import functools
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from absl import logging
from ml_collections import ConfigDict

from rl_lm.data.columns import PLACEHOLDER, fold_name, is_blank
from rl_lm.errors import UserError, choose, suggest
from rl_lm.types import Example

_KEY = "table_row"
_QUESTIONS = {
  "classification": "What is the value of {target}? Answer with one of: {labels}.",
  "regression": "What is the value of {target}? Answer with a number, usually {low} to {high}.",
}
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_DRESSED_NUMBER = re.compile(r"\W{0,2}\d[\d., ]*\W{0,2}")  # Such as 12,5 or $5 or 5%.
# As pandas and R write them. A sorted table leaks through them.
_ROW_NUMBERS = ("", "Unnamed: 0")
_MOST_NUMBERS_AS_LABELS = 10
_MOST_LABELS = 100
_FEWEST_IDS = 20


class TableRow(NamedTuple):
  """What an example keeps of its table, as plain values.

  Attributes:
    clauses: One for each feature, in the prompt's order.
    question: What follows them.
    labels: The allowed answers, or none in regression.
    span: In regression, the largest target of the training rows less the smallest.
  """

  clauses: Sequence[str]
  question: str
  labels: Sequence[str]
  span: float

  @property
  def prompt(self) -> str:
    return "".join(self.clauses) + self.question

  def fields(self) -> dict[str, Any]:
    """Returns the example's columns. With `prompt_parts`, it must fit in any order."""
    parts = [*self.clauses, self.question]
    return {"prompt": self.prompt, "prompt_parts": parts, _KEY: self._asdict()}


def table_row(example: Example) -> TableRow:
  """Returns what the row function `table` left in the example."""
  if not isinstance(kept := example.fields.get(_KEY), Mapping):
    raise UserError(f"{example.id} is not a row of a table. Set data.row_function=table.")
  return TableRow(**kept)


def reordered(example: Example, order: Sequence[int], **fields: Any) -> Example:
  """Returns the example with its clauses in this order, and with more fields."""
  row = table_row(example)
  row = row._replace(clauses=[row.clauses[place] for place in order])
  fields = {**example.fields, **fields, **row.fields()}
  return dataclasses.replace(example, prompt=row.prompt, fields=fields)


def number(text: str) -> float | None:
  """Returns the finite number that is all of the text, if it is one."""
  return value if _NUMBER.fullmatch(text) and math.isfinite(value := float(text)) else None


class Table:
  """A row function that gives each row a `prompt`, and its target as the `answer`.

  Args:
    config: Its `data.answer_field` names the target, which is otherwise the last column.
    task: `classification`, `regression`, or empty to tell from the targets.
    ignore: Columns that are no features, with commas between them.
    missing: Cells that stand for no value, likewise. A blank one always does.
    digits: The significant digits of a fraction. Digits before the point are all kept.
    clause: How a feature is written, with what ends it.
    question: Empty for the task's usual one. It may hold {target}, {labels}, {low} and {high}.
  """

  writes_prompt = True

  def __init__(
    self,
    *,
    config: ConfigDict,
    task: str = "",
    ignore: str = "",
    missing: str = "?, NA, N/A, NaN, nan, null, NULL, #N/A",
    digits: int = 6,
    clause: str = "{name}: {value}\n",
    question: str = "",
  ) -> None:
    if task:
      choose("table.task", task, _QUESTIONS)
    if digits < 1:
      raise UserError(f"table.digits must be at least 1, but is {digits}.")
    if set(PLACEHOLDER.findall(clause)) != {"name", "value"}:
      raise UserError(f"table.clause is {clause!r}, but must hold just {{name}} and {{value}}.")
    if config.data.prompt_field:
      raise UserError(
        "A table's prompt is made of all its columns, so unset data.prompt_field. To word it, set "
        "table.clause and table.question, and to leave columns out, table.ignore."
      )
    self._task, self._digits, self._clause, self._question = task, digits, clause, question
    self._target, self._named = config.data.answer_field, bool(config.data.columns)
    self._ignored, self._missing = _listed(ignore), set(_listed(missing))
    self._worked = config.supervised.target_field  # A worked answer would give the target away.
    self._features: list[str] = []
    self._nominal: dict[str, Collection[str]] = {}
    self._warned = False

  def recognise(self, names: Iterable[str]) -> int:
    """Tells the header from a title above it."""
    return int(bool(self._target) and fold_name(self._target) in map(fold_name, names))

  def declare_nominal(self, columns: Mapping[str, Collection[str]]) -> None:
    """Takes the training file's word that these hold labels, even such as 26 or NA."""
    if not self._features:
      self._nominal |= columns

  def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
    if not self._features:  # It is yet to be fitted, and data.filter needs the answer even so.
      target = _find(self._target or _last(row), row)
      return {**row, "prompt": "a row", "answer": target and self._text(row, target), _KEY: row}
    if absent := [name for name in self._always if name not in row]:
      raise UserError(f"the training rows have a column {absent[0]!r}, and this row has none.")
    clauses = [
      _filled(self._clause, name=name.strip(), value=self._cell(row, name) or "missing")
      for name in self._features
    ]
    kept = TableRow(clauses, self._question, self._labels, self._span)
    return {**row, **kept.fields(), "answer": self._answer(row)}

  def fit(self, examples: Iterable[Example]) -> None:
    """Takes the features, and the labels or the range, from the training rows."""
    cells: dict[str, set[str | None]] = collections.defaultdict(set)
    counts: collections.Counter[str] = collections.Counter()
    total, last = 0, ""
    for example in examples:
      row = example.fields[_KEY]
      total, last = total + 1, last or _last(row)
      counts.update(row.keys())
      for name in row:
        cells[name].add(self._text(row, name))
    values = {name: {text for text in texts if text} for name, texts in cells.items()}
    self._numeric = {name for name in values if all(map(_is_quantity, values[name]))}
    self._numeric -= self._nominal.keys()
    if not self._named:
      _check_header(values, self._numeric)
    guessed = not (self._target and self._task)
    self._target = _column("data.answer_field", self._target or last, values)
    left_out = {
      self._target,
      *_ROW_NUMBERS,
      *(_column("table.ignore", n, values) for n in self._ignored),
    }
    if self._worked:
      left_out.add(_column("supervised.target_field", self._worked, values))
    if not (features := [name for name in values if name not in left_out]):
      raise UserError(f"data.train has no feature beside its target, {self._target!r}.")
    self._fit_target({self._printed(text, self._target) for text in values[self._target]})
    self._features, self._always = features, [name for name in features if counts[name] == total]
    if guessed:
      kind = f"one of {len(self._labels)} labels" if self._labels else "a number"
      _warn_once(
        f"The table's target is {self._target!r}, read as {kind}, from {len(features)} features. "
        "To choose otherwise, set data.answer_field or table.task."
      )
    for name in features:
      if len(values[name]) == total >= _FEWEST_IDS and all(map(str.isdecimal, values[name])):
        _warn_once(
          f"{name!r} differs in every row. If it is an id, list it in table.ignore: in a sorted "
          "table it gives the target away."
        )

  def _fit_target(self, targets: set[str]) -> None:
    name, words = self._target, sorted(text for text in targets if number(text) is None)
    numbers = sorted(targets.difference(words), key=lambda text: (float(text), text))
    if len({*words, *map(float, numbers)}) < 2:
      raise UserError(
        f"The target {name!r} has {'only one' if targets else 'no'} value in data.train, so there "
        "is nothing to predict. Check data.answer_field, which by default is the last column."
      )
    many = len(numbers) > max(_MOST_NUMBERS_AS_LABELS, len(words))
    fractions = not words and any(float(text) % 1 for text in numbers)
    is_quantity = (many or fractions) and name not in self._nominal
    task = self._task or ("regression" if is_quantity else "classification")
    if task == "regression":
      if words:
        raise UserError(
          f"The target {name!r} is read as a number, but a training row has {words[0]!r:.60}. Mend "
          "it, list it in table.missing, or set table.task=classification."
        )
      self._labels, self._span = [], float(numbers[-1]) - float(numbers[0])
      facts = {"low": numbers[0], "high": numbers[-1]}
    else:
      dressed = sum(bool(_DRESSED_NUMBER.fullmatch(text)) for text in targets)
      doubtful = len(targets) > _MOST_LABELS or dressed > _MOST_NUMBERS_AS_LABELS
      if doubtful and not self._task and name not in self._nominal:
        raise UserError(
          f"The target {name!r} has {len(targets)} values, such as {words[0]!r:.60}. Name another "
          "in data.answer_field, write numbers as 1000.5, or set table.task=classification."
        )
      if len({word.casefold() for word in words}) < len(words):
        _warn_once(f"Some labels of {name!r} differ only in case. They count as different ones.")
      self._labels, self._span = numbers + words, 0.0
      quote = '"' * any("," in label for label in targets)
      facts = {"labels": ", ".join(f"{quote}{label}{quote}" for label in self._labels)}
    question = self._question or _QUESTIONS[task]
    if unknown := set(PLACEHOLDER.findall(question)) - {"target", *facts}:
      hint = suggest(min(unknown), ["target", *facts])
      raise UserError(f"In {task}, table.question has no {{{min(unknown)}}}. {hint}")
    self._question = _filled(question, target=name.strip(), **facts)

  def _answer(self, row: Mapping[str, Any]) -> str | None:
    if (answer := self._cell(row, self._target)) is None:
      return None
    if not self._labels and number(answer) is None:
      raise UserError(f"the target {self._target!r} is {answer!r:.60}, which is not a number.")
    if self._labels and answer not in self._labels and not self._warned:
      self._warned = True
      logging.warning(
        "No training row has the label %.60r, so the question does not offer it. Rows with such "
        "labels are kept, and no response to them is right.",
        answer,
      )
    return answer

  def _cell(self, row: Mapping[str, Any], name: str) -> str | None:
    text = self._text(row, name)
    return text and self._printed(text, name)

  def _text(self, row: Mapping[str, Any], name: str) -> str | None:
    if is_blank(value := row.get(name)):
      return None
    if isinstance(value, bool | list | dict):
      return json.dumps(value, ensure_ascii=False, default=str)
    text = str(value).strip()
    return None if text in self._missing and text not in self._nominal.get(name, ()) else text

  def _printed(self, text: str, name: str) -> str:
    """Makes 12500.0 into 12500, but only in a column of numbers: elsewhere 1.10 may be a name."""
    if name not in self._numeric or number(text) is None:
      return text
    exact = decimal.Decimal(text)
    places = max(self._digits - 1 - exact.adjusted(), 0) if exact else 0
    written = f"{exact:z.{places}f}"
    return written.rstrip("0").rstrip(".") if places else written


@functools.cache
def _warn_once(message: str) -> None:
  """A run fits the function again for each set that it reads."""
  logging.warning("%s", message)


def _is_quantity(text: str) -> bool:
  """A leading zero, as in the postcode 02134, marks a code."""
  return number(text) is not None and not re.match("0[0-9]", text)


def _listed(text: str) -> list[str]:
  return [part.strip() for part in text.split(",") if part.strip()]


def _filled(template: str, **values: str) -> str:
  return PLACEHOLDER.sub(lambda match: values[match[1]], template)


def _last(row: Mapping[str, Any]) -> str:
  """A separator at the end of each line makes one more column, without a name."""
  return next(filter(None, reversed(list(row))), "")


def _find(name: str, columns: Mapping[str, Any]) -> str | None:
  if name in columns:
    return name
  return next((column for column in columns if fold_name(column) == fold_name(name)), None)


def _column(key: str, name: str, columns: Mapping[str, Any]) -> str:
  if (found := _find(name, columns)) is None:
    raise UserError(f"{key} names {name!r}, which is not a column. {suggest(name, columns):.500}")
  return found


def _check_header(values: Mapping[str, set[str]], numeric: set[str]) -> None:
  """Refuses a header that reads like one more row. Columns named 0, 1, 2 and so on are fine."""
  names = [name for name in values if name not in _ROW_NUMBERS]
  alike = [n for n in names if n in values[n] or (n in numeric and number(n) is not None)]
  counted = any(alike == [str(start + i) for i in range(len(alike))] for start in (0, 1))
  if 2 * len(alike) > len(names) and not counted:
    raise UserError(
      f"data.train seems to have no header, as its columns are named {', '.join(names):.80}. "
      "Name them in data.columns, with commas between."
    )
