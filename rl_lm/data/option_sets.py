"""Reads multiple-choice rows whose answer is a set of options. See docs/clarity.md."""

import ast
import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Mapping
from string import ascii_uppercase
from typing import Any

from ml_collections import ConfigDict

from rl_lm.data.columns import ANSWER_FIELDS, PLACEHOLDER, PROMPT_FIELDS, get, is_blank
from rl_lm.data.row_functions import KEY_COLUMNS, labelled, labels_meant
from rl_lm.data.rows import OddRow, Row
from rl_lm.data.values import read_prompt
from rl_lm.errors import UserError, choose
from rl_lm.types import Messages

_QUESTIONS = ("question.stem", *PROMPT_FIELDS, "stem", "statement")
_CONTEXTS = ("context", "passage")
_OPTIONS = ("options", "choices", "option_list", "question.choices")
_OTHER_KEYS = ("answers", "correct_answer", "ground_truth", "cop", "gold", "label", "target")
_OPTION_COLUMN = re.compile(r"(?:(?:option|choice|answer)[ _]?|op)?([a-z])")
_OPTION_LINE = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]+(.*\S)[ \t\r]*(?:\n|\Z)", re.MULTILINE)
_LONGEST_CELL = 2**16


def braced(letters: Iterable[str]) -> str:
  """Writes a set as `{A, C}`."""
  return f"{{{', '.join(sorted(letters))}}}"


def listed(options: Mapping[str, str]) -> str:
  """Gives each option a line, as a template's `{options}` does."""
  return "\n".join(f"{letter}. {text}" for letter, text in options.items())


def as_text(prompt: str | Messages) -> str:
  """Returns what a prompt says, without any system message."""
  if isinstance(prompt, str):
    return prompt
  return "\n".join(m.get("content") or "" for m in prompt if m["role"] != "system")


class OptionSets:
  """A row function that makes the prompt list the `options`, and the `answer` a set such as `{A}`.

  It adds `stem`, the question without its options, and `demonstration`, a response that has a bare
  verdict for each option, for a warm start.

  Args:
    options: Their column. By default a usual name, a column for each, or lines of the prompt.
    key: What the answers are: `label`, `index` (from 0), `number` (from 1), `text` or `any`.
    config: May name the columns of the question and the answer.
  """

  def __init__(
    self, *, options: str = "", key: str = "any", config: ConfigDict | None = None
  ) -> None:
    choose("option_sets.key", key, dict.fromkeys(("any", "label", "index", "number", "text")))
    self._options, self._key = options, key
    self._prompt = config.data.prompt_field if config else ""
    self._answer = config.data.answer_field if config else ""

  def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
    given = self._given_options(row) or _in_text(as_text(self._question(row)))[0]
    # Parquet gives every row the labels of all, and a table pads its shorter rows.
    shown = [label for label, text in given.items() if not is_blank(text)]
    if len(shown) < 2:
      raise OddRow("under 2 options (if their column has another name, set option_sets.options)")
    letters = dict(zip(shown, ascii_uppercase, strict=False))
    options = {letters[label]: str(given[label]) for label in shown}
    new = row | {"options": options}
    new |= self._prompt_and_stem(new, options)
    if self._answer:
      columns = _present(row, [self._answer])
    else:
      columns = _present(row, KEY_COLUMNS) or _present(row, _OTHER_KEYS)[:1]
    if not columns:  # The reader complains of that, if it needs an answer.
      return new
    # A key that matches no option, such as a synonym of one, contradicts nothing.
    meant = [sets for name in columns if (sets := self._sets(name, get(row, name), given))]
    agreed = set.intersection(*meant) if meant else set()
    if len(agreed) > 1:
      raise OddRow("an answer that can be read in two ways (set option_sets.key)")
    if not agreed or not (labels := agreed.pop()) <= letters.keys():
      raise OddRow("an answer that is missing, names no option, or contradicts another column")
    gold = {letters[label] for label in labels}
    verdicts = listed({x: "yes" if x in gold else "no" for x in options})
    new["demonstration"] = f"<think>\n{verdicts}\n</think><answer>{braced(gold)}</answer>"
    read_later = [name for name in columns if self._answer or name.lower() in ANSWER_FIELDS]
    return new | dict.fromkeys(["answer", *read_later], braced(gold))

  def _given_options(self, row: dict[str, Any]) -> dict[str, Any]:
    for name in _present(row, [self._options] if self._options else _OPTIONS):
      if not is_blank(value := _parsed(get(row, name))) and value not in ([], {}):
        return {} if isinstance(value, list) and len(value) < 2 else labelled(value)
    found = {m[1].upper(): row[n] for n in row if (m := _OPTION_COLUMN.fullmatch(n.lower()))}
    count = next((n for n, x in enumerate(ascii_uppercase) if x not in found), len(found))
    return {x: found[x] for x in ascii_uppercase[:count]} if count > 1 else {}

  def _question(self, row: dict[str, Any]) -> str | Messages:
    if self._prompt:
      return read_prompt(Row(0, row), next(iter(_present(row, [self._prompt])), self._prompt))
    if not (names := _present(row, _QUESTIONS)):
      raise UserError(
        f"no column has a usual name for questions. Set data.prompt_field to one of: {list(row)}."
      )
    question = read_prompt(Row(0, row), names[0])
    if names[0].lower() == "prompt" or not isinstance(question, str):  # Those are complete.
      return question
    template = "\n".join(f"{{{name}}}" for name in [*_present(row, _CONTEXTS), names[0]])
    return as_text(read_prompt(Row(0, row), template)).strip()

  def _prompt_and_stem(self, row: dict[str, Any], options: Mapping[str, str]) -> dict[str, Any]:
    prompt = self._question(row)
    text, lines = as_text(prompt), listed(options)
    inline, stem = _in_text(text)
    if inline != options:
      stem = text.replace(lines, "")
    if stem == text:
      if PLACEHOLDER.search(self._prompt) and self._prompt not in row:
        raise UserError("the prompt does not show the options. Put {options} in data.prompt_field.")
      if isinstance(prompt, str):
        prompt = f"{prompt.rstrip()}\n{lines}"
      else:
        prompt = [*prompt[:-1], {**prompt[-1], "content": f"{prompt[-1]['content']}\n{lines}"}]
    # A template is left to the reader, which also checks its columns.
    columns = _present(row, [self._prompt]) if self._prompt else ["prompt"]
    return dict.fromkeys(columns, prompt) | {"stem": stem.strip()}

  def _sets(self, column: str, key: Any, options: Mapping[str, Any]) -> set[frozenset[str]]:
    """Returns each set of labels that a key may mean."""
    if is_blank(key):
      return set()
    if not isinstance(key, list | dict) and (labels := self._labels(column, key, options)):
      return {frozenset([label]) for label in labels}
    if key == "none":  # With a capital, it is how Python writes a missing value.
      return {frozenset()}
    if isinstance(key := _parsed(key), str):
      if not (key := re.findall(r"[^\s,;|&{}()\[\]]+", re.sub(r"\band\b", " ", key))):
        return set()
      # In order, so that a disease such as CAD is not three options.
      if len(key) == 1 and re.fullmatch("[A-Z]+", key[0]) and sorted(set(key[0])) == list(key[0]):
        key = list(key[0])
    if not isinstance(key, list) and key != {}:
      return set()
    flags = len(key) == len(options) and all(x in (0, 1) for x in key)
    if flags and (len(key) > 2 or isinstance(key[0], bool)):
      return {frozenset(label for label, on in zip(options, key, strict=True) if on)}
    sets: set[frozenset[str]] = {frozenset()}
    for item in key:
      sets = {known | {label} for known in sets for label in self._labels(column, item, options)}
    return sets

  def _labels(self, column: str, key: Any, options: Mapping[str, Any]) -> list[str]:
    """Returns the labels that one item of a key may mean."""
    text = str(int(key) if isinstance(key, float) and key.is_integer() else key).strip().casefold()
    if self._key in ("label", "text"):
      names = {label: label if self._key == "label" else options[label] for label in options}
      return [label for label, name in names.items() if str(name).strip().casefold() == text]
    index = int(text.removesuffix(".0")) if re.fullmatch(r"\d{1,9}(\.0)?", text) else None
    if self._key != "any":
      first = int(self._key == "number")
      return [label for place, label in enumerate(options, first) if place == index]
    # Only the columns that are named for an index or a label go by that first.
    column = column if column in (*KEY_COLUMNS, "cop") else "answer"
    try:
      labels = labels_meant(column, key, options)
      if isinstance(key, str) and index is not None and (not labels or index < len(options)):
        by_place = labels_meant(column, index, options)  # A table's cells are all text.
        return [*labels, *by_place] if column == "answer" else by_place
    except UserError as error:
      raise UserError(f"{error} Or set option_sets.key=number.") from None
    return labels


def _present(row: Mapping[str, Any], names: Iterable[str]) -> list[str]:
  """Returns those of `names` that the row has, as it spells them."""
  spelled = {name.lower(): name for name in row}
  names = [name if name in row else spelled.get(name.lower(), name) for name in names]
  return [name for name in names if get(row, name, ...) is not ...]


def _in_text(text: str) -> tuple[dict[str, str], str]:
  """Returns the last lines that are lettered from A, and the text without them."""
  run: list[re.Match[str]] = []
  for line in _OPTION_LINE.finditer(text):
    if line[1] == "A":
      run = [line]
    elif run and ord(line[1]) == ord(run[-1][1]) + 1:
      run.append(line)
  if len(run) < 2:
    return {}, text
  return {line[1]: line[2] for line in run}, text[: run[0].start()] + text[run[-1].end() :]


def _parsed(value: Any) -> Any:
  """Reads a list or an object that was saved into one cell, as JSON or as Python prints it."""
  if isinstance(value, str) and value.lstrip()[:1] in "[{" and len(value) < _LONGEST_CELL:
    for parse in (json.loads, ast.literal_eval):
      with (
        contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
      ):
        return list(found) if isinstance(found := parse(value.strip()), set) else found
  return value
