"""Decides which columns of a data set hold its prompts and its answers."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from absl import logging

from rl_lm.data.rows import Row
from rl_lm.errors import UserError, suggest

# In order of preference: a final answer comes before a worked solution.
PROMPT_FIELDS = (
  *("prompt", "question", "problem", "query", "quiz", "messages"),
  *("question.problem", "instruction", "input"),
)
_FINAL_ANSWERS = (
  *("answer", "final_answer", "ground_truth", "reward_model.ground_truth", "expected_answer"),
  *("correct_answer", "ground_truth_answer", "question.ground_truth_answer"),
)
ANSWER_FIELDS = (*_FINAL_ANSWERS, "solution", "solution_text", "target")
# Columns without which a question usually cannot be answered.
_COMPANIONS = ("context", "passage", "input", "options", "choices")

# A column in a template. Braces round anything else, as in `\boxed{}`, are text. So is
# `\boxed{answer}`, which would otherwise hand the model its answer.
PLACEHOLDER = re.compile(r"(?<!\\boxed)\{(\w[\w. -]*)\}")
_THOUSANDS_OR_DECIMALS = re.compile(r"\s*-?[1-9]\d{0,2}[.,]\d{3}\s*")
_ABSENT = object()


def get(fields: Any, name: str, default: Any = None) -> Any:
  """Looks up a column, which may have a dot in its name, or else a dotted path."""
  if not isinstance(fields, dict):
    return default
  if name in fields:
    return fields[name]
  head, dot, rest = name.partition(".")
  return get(fields.get(head), rest, default) if dot else default


def is_blank(value: Any) -> bool:
  """Whether a value stands for none."""
  if isinstance(value, str):
    return not value or value.isspace()
  return value is None or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN.


def is_scalar(value: Any) -> bool:
  """Whether a value can be an answer."""
  return not is_blank(value) and not isinstance(value, list | dict | bytes)


@dataclasses.dataclass(frozen=True)
class Wanted:
  """The columns that were asked for. An empty name means the first usual one."""

  prompt: str = ""
  answer: str = ""
  require_answer: bool = True

  def recognise(self, names: Iterable[str]) -> int:
    """Returns 0 if no name can be the prompt's, else 1, or 2 if one can be the answer's too."""
    found = set(map(fold_name, names))
    prompts = [self.prompt, *PLACEHOLDER.findall(self.prompt)] if self.prompt else PROMPT_FIELDS
    if not any({name, name.partition(".")[0]} & found for name in map(fold_name, prompts)):
      return 0
    return 1 + bool(found.intersection([fold_name(self.answer)] if self.answer else ANSWER_FIELDS))

  def find(self, source: str, rows: Sequence[Row]) -> tuple[str, str | None]:
    """Returns the prompt's column or template and the answer's column, as `rows` spell them."""
    table = _Table(source, rows)
    prompt, answer = self._prompt(table), self._answer(table)
    if answer and rows[0].decimal_commas:
      _warn_of_thousands(source, rows, answer)
    return prompt, answer

  def _prompt(self, table: "_Table") -> str:
    if PLACEHOLDER.search(self.prompt) and not table.present([self.prompt]):
      return PLACEHOLDER.sub(lambda m: f"{{{table.named('prompt', m[1])}}}", self.prompt)
    if self.prompt:
      return table.named("prompt", self.prompt)
    names = table.present(PROMPT_FIELDS)
    if not names:
      raise table.no_column("prompt", "no column has a usual name for prompts")
    name = next((n for n in names if not isinstance(table.first(n), dict)), names[0])
    left_out = [other for other in table.present(_COMPANIONS) if table.first(other) is not None]
    if name in left_out:
      left_out.remove(name)
    if left_out and fold_name(name) not in ("prompt", "messages"):  # Those are complete.
      logging.warning(
        "%s: the prompt is %r alone, without %s. To join them, set data.prompt_field='%s'.",
        *(table.source, name, " or ".join(map(repr, left_out))),
        " ".join(f"{{{column}}}" for column in (name, *left_out)),
      )
    return name

  def _answer(self, table: "_Table") -> str | None:
    if self.answer:
      return table.named("answer", self.answer)
    names = table.present(ANSWER_FIELDS)
    # A usual name may hold something else, such as a list of test cases for the user's own reward.
    usable = [name for name in names if any(map(is_scalar, table.values(name)))]
    if not usable:
      if not self.require_answer:
        return next((name for name in names if table.first(name) is None), None)
      if not names:
        raise table.no_column("answer", "no column has a usual name for answers")
      return names[0]
    if self.require_answer:
      for rival in table.present([*_FINAL_ANSWERS, "target"]):
        table.check_agreement(usable[0], rival)
    return usable[0]


class _Table:
  """The first rows of a data set."""

  def __init__(self, source: str, rows: Sequence[Row]) -> None:
    self.source, self._rows = source, rows
    self._columns = list(dict.fromkeys(name for row in rows for name in row.fields))

  def values(self, name: str) -> Iterator[Any]:
    return (get(row.fields, name) for row in self._rows)

  def first(self, name: str) -> Any:
    return next((value for value in self.values(name) if not is_blank(value)), None)

  def present(self, names: Iterable[str]) -> list[str]:
    """Returns those of `names` that some row has, as it spells them."""
    spelled = {fold_name(column): column for column in reversed(self._columns)}
    return [
      name
      for name in (n if n in self._columns else spelled.get(fold_name(n), n) for n in names)
      if any(get(row.fields, name, _ABSENT) is not _ABSENT for row in self._rows)
    ]

  def check_agreement(self, name: str, rival: str) -> None:
    """Refuses to choose between two answers, one of which may be a model's own attempt."""
    for row, *pair in zip(self._rows, self.values(name), self.values(rival), strict=True):
      shorter, longer = sorted((str(value).strip() for value in pair), key=len)
      if all(map(is_scalar, pair)) and shorter not in longer:  # A solution holds its answer.
        raise UserError(
          f"{self.source}:{row.place}: {name!r} is {pair[0]!r:.40} but {rival!r} is "
          f"{pair[1]!r:.40}. Set data.answer_field to the one that holds the right answers."
        )

  def named(self, kind: str, name: str) -> str:
    if found := self.present([name]):
      return found[0]
    nearest = suggest(name, self.names())
    hint = f" {nearest}" if nearest.endswith("?") else ""
    raise self.no_column(kind, f"there is no column {name!r}", hint)

  def no_column(self, kind: str, cause: str, hint: str = "") -> UserError:
    names = [f"{name!r:.60}" for name in self.names()]
    return UserError(
      f"{self.source}:{self._rows[0].place}: {cause}.{hint} Set data.{kind}_field to one of: "
      f"{', '.join(names[:40])}{', ...' if len(names) > 40 else '.'}"
    )

  def names(self) -> list[str]:
    return list(dict.fromkeys([*self._columns, *_dotted_names(self._rows[0].fields)]))


def filter_column(source: str, rows: Sequence[Row], name: str, answer: str | None) -> str:
  """Returns a filter's column as `rows` spell it. `answer` is the gold, unless it is a column."""
  table = _Table(source, rows)
  if found := table.present([name]):
    return found[0]
  if answer and name == "answer":
    return answer
  raise UserError(
    f"{source}: data.filter names {name!r}, which is not a column. {suggest(name, table.names())}"
  )


def _warn_of_thousands(source: str, rows: Sequence[Row], name: str) -> None:
  for row in rows:
    if _THOUSANDS_OR_DECIMALS.fullmatch(answer := row.fields[name]):
      logging.warning(
        "%s:%s: in answers such as %r, a point is read as the decimal point and a comma as marking "
        "thousands. If your spreadsheet means the reverse, save it with English number formats.",
        *(source, row.place, answer),
      )
      return


def fold_name(name: str) -> str:
  """Removes differences of case, and between spaces, hyphens and underscores."""
  return "_".join(name.lower().replace("-", " ").split())


def _dotted_names(fields: Mapping[str, Any]) -> Iterator[str]:
  for key, value in fields.items():
    yield from (f"{key}.{n}" for n in _dotted_names(value)) if isinstance(value, dict) else [key]
