"""From a row of the user's data to a line with a budget, and its prompt."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from rl_lm.data.columns import fold_name, get, is_blank
from rl_lm.data.rows import OddRow
from rl_lm.errors import UserError, choose, suggest
from rl_lm.options import check_at_least
from rl_lm.recipes.homura import budgets
from rl_lm.recipes.homura.budgets import Budget
from rl_lm.recipes.homura.syllables import LANGUAGES, counter_named
from rl_lm.types import Example

SECTION = "timed_lines"
JSON_KEY = "translated_text"
TEMPLATE = (
  "{context}Translate this line from {source_language} into {target_language} for dubbing. Use "
  "{fewest} to {most} syllables. Keep what matters, and add nothing. {form}\n\n{source}"
)
_FORMS = {
  "json": f'Reply with JSON alone: {{"{JSON_KEY}": "..."}}',
  "plain": "Reply with the translation alone.",
}
_PLACEHOLDERS = (
  "source",
  "source_language",
  "target_language",
  "fewest",
  "most",
  "context",
  "form",
)
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_SAND_GLASS = {
  "source": "text_ocr_modify",
  "reference": "translation_text",
  "preceding": "preceding_text",
  "following": "following_text",
}


class Line(NamedTuple):
  """The columns that `TimedLines` gives every row."""

  source: str
  reference: str
  preceding: str
  following: str
  source_language: str
  target_language: str
  source_syllables: int
  min_syllables: float
  max_syllables: float
  output_format: str

  @classmethod
  def of(cls, example: Example) -> "Line":
    """Reads them back."""
    if not example.fields.keys() >= set(cls._fields):
      raise UserError(f"{example.id} has no budget of syllables. Set data.row_function={SECTION}.")
    return cls(*(example.fields[name] for name in cls._fields))

  @property
  def budget(self) -> Budget:
    """Its two ends."""
    return Budget(self.min_syllables, self.max_syllables)

  @property
  def neighbours(self) -> dict[str, str]:
    """The source's lines around this one, as far as there are any."""
    return {name: text for name in ("preceding", "following") if (text := getattr(self, name))}

  @property
  def languages(self) -> tuple[str, str]:
    """The source's and the target's, as a prompt names them."""
    source, target = (LANGUAGES.get(x, x) for x in (self.source_language, self.target_language))
    return source, target


class TimedLines:
  """A row function. It reads what `build` writes, Sand-Glass, or any table with a `source`.

  Args:
    source_language: For rows that name none.
    target_language: Likewise.
    band: The lowest and the highest syllable ratio. If it is set, budgets are worked out anew.
    mean_length: The characters below which the band widens. Likewise.
    counter: `spoken`, `pyphen` or your own `(text, language) -> syllables`.
    output_format: `json` or `plain`.
    template: The prompt.
    config: Its `data.prompt_field` and `data.answer_field` may name the source and the reference.
  """

  writes_prompt = True

  def __init__(
    self,
    *,
    source_language: str = "",
    target_language: str = "",
    band: Sequence[float] = (),
    mean_length: float = 0.0,
    counter: str = "spoken",
    output_format: str = "json",
    template: str = TEMPLATE,
    config: ConfigDict | None = None,
  ) -> None:
    choose(f"{SECTION}.output_format", output_format, _FORMS)
    check_at_least(0, SECTION, mean_length=mean_length)
    for name in (used := _PLACEHOLDER.findall(template)):
      if name not in _PLACEHOLDERS:
        raise UserError(f"{SECTION}.template has {{{name}}}. {suggest(name, _PLACEHOLDERS)}")
    if "source" not in used:
      raise UserError(f"{SECTION}.template lacks {{source}}, the line to translate.")
    self._languages = {"source_language": source_language, "target_language": target_language}
    self._band = None if band in ((), []) else budgets.checked_band(f"{SECTION}.band", band)
    self._counter, self._count = counter, counter_named(f"{SECTION}.counter", counter)
    self._mean_length, self._format, self._template = mean_length, output_format, template
    data = config.data if config else {}
    self._named = {"source": data.get("prompt_field"), "reference": data.get("answer_field")}

  def recognise(self, names: Iterable[str]) -> int:
    """Tells a table's header from a title."""
    wanted = {fold_name(self._named["source"] or "source"), _SAND_GLASS["source"]}
    return int(not wanted.isdisjoint(map(fold_name, names)))

  def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
    line = self._line(row)
    fitting, (source_language, target_language) = line.budget.whole_numbers, line.languages
    values = {
      "source": line.source,
      "source_language": source_language,
      "target_language": target_language,
      "fewest": str(max(fitting[0], 1)),
      "most": str(fitting[-1]),
      "context": "".join(f"The {name} lines:\n{x}\n\n" for name, x in line.neighbours.items()),
      "form": _FORMS[self._format],
    }
    answer = line.reference
    if answer and self._format == "json":
      answer = json.dumps({JSON_KEY: answer}, ensure_ascii=False)
    prompt = _PLACEHOLDER.sub(lambda match: values[match[1]], self._template)
    return {**row, **line._asdict(), "prompt": prompt, "answer": answer or None}

  def _line(self, row: dict[str, Any]) -> Line:
    is_sand_glass = _SAND_GLASS["source"] in row
    row = {fold_name(name): value for name, value in row.items()} | row
    texts = {name: self._text(row, name) for name in _SAND_GLASS}
    source = self._language(row, "source_language", "zh" * is_sand_glass)
    target = self._language(row, "target_language", "en" * is_sand_glass)
    if is_sand_glass and target != "en" and not (self._named["reference"] or "reference" in row):
      texts["reference"] = ""  # The benchmark's are English.
    self._count("a", target)  # An unknown language shows before any training.
    if not (syllables := self._count(texts["source"], source)):
      raise OddRow("a source that has nothing to say aloud")
    budget = self._budget(row, len(texts["source"]), syllables, source)
    return Line(
      **texts,
      source_language=source,
      target_language=target,
      source_syllables=syllables,
      min_syllables=budget.low,
      max_syllables=budget.high,
      output_format=self._format,
    )

  def _budget(self, row: Mapping[str, Any], length: int, syllables: int, language: str) -> Budget:
    """What the config does not set stays as the builder had it, such as a budget by the clock."""
    if (counter := row.get("budget_counter") or self._counter) != self._counter:
      raise UserError(
        f"its budget was counted by {counter!r}, but {SECTION}.counter is {self._counter!r}. Use "
        "the same one."
      )
    if not (self._band or self._mean_length) and (own := _own_budget(row)):
      return own
    band = self._band or budgets.checked_band("budget_band", row.get("budget_band") or budgets.BAND)
    mean = self._mean_length or _number(row, "mean_length") or budgets.usual_length(language)
    return budgets.budget_of(_number(row, "budget_basis") or syllables, length, mean, band)

  def _text(self, row: dict[str, Any], name: str) -> str:
    named = self._named.get(name)
    columns = [named, fold_name(named)] if named else [name, _SAND_GLASS[name]]
    found = [value for column in columns if (value := get(row, column, ...)) is not ...]
    if not found and (named or name == "source"):
      key = "prompt_field" if name == "source" else "answer_field"
      raise UserError(f"there is no column {columns[0]!r}. Name the {name}'s in data.{key}.")
    value = found[0] if found else None
    parts = [x for x in (value if isinstance(value, list) else [value]) if not is_blank(x)]
    if not all(isinstance(part, str | int | float) for part in parts):
      raise UserError(f"the {name} is {value!r:.60}, but must be text or a list of lines.")
    return "\n".join(str(part).strip() for part in parts)

  def _language(self, row: Mapping[str, Any], name: str, default: str) -> str:
    own, given = "" if is_blank(row.get(name)) else str(row[name]).strip(), self._languages[name]
    if own and given and own != given:
      raise UserError(f"its {name} is {own!r}, but {SECTION}.{name} is {given!r}. Unset that.")
    if not (own or given or default):
      raise UserError(f"it has no {name}. Set {SECTION}.{name} to one of {', '.join(LANGUAGES)}.")
    return own or given or default


def _own_budget(row: Mapping[str, Any]) -> Budget | None:
  low, high = _number(row, "min_syllables"), _number(row, "max_syllables")
  if low is None and high is None:
    return None
  budget = Budget(low or 0.0, high or 0.0)
  if budget.high < 1 or not budget.whole_numbers:
    raise UserError(f"no translation fits min_syllables {low} and max_syllables {high}.")
  return budget


def _number(row: Mapping[str, Any], name: str) -> float | None:
  if is_blank(row.get(name)):
    return None
  try:
    if 0 <= (number := float(row[name])) < math.inf:
      return number
  except (TypeError, ValueError):
    pass
  raise UserError(f"{name} is {row[name]!r:.60}, but must be a number from 0.")
