"""Reads a row as a case: atomic facts, a multiple-choice question, and what the doctor is told."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from rl_lm.data.row_functions import multiple_choice
from rl_lm.data.rows import OddRow
from rl_lm.errors import UserError, choose
from rl_lm.types import Example

_OPENINGS = ("first_sentence", "half", "none", "all")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


@dataclasses.dataclass(frozen=True)
class Case:
  """The columns that `PatientCases` writes.

  Attributes:
    opening: What the doctor is told at the start.
    shown: How many of the first facts that is. If 0, a checker finds those that it states.
  """

  facts: tuple[str, ...]
  question: str
  options: Mapping[str, str]
  opening: str
  shown: int

  @classmethod
  def of(cls, example: Example) -> "Case":
    """Returns the example's case."""
    try:
      facts, *others = (example.fields[field.name] for field in dataclasses.fields(cls))
    except KeyError:
      raise UserError(
        f"{example.id} is not a case with facts for a patient to tell. Read it from a file, with "
        "data.row_function=patient_cases."
      ) from None
    return cls(tuple(facts), *others)

  @property
  def listed_options(self) -> str:
    """A line for each, after its letter."""
    return "\n".join(f"{letter}. {text}" for letter, text in self.options.items())


class PatientCases:
  """A row function for rows with `facts`, a `question`, `options` and a key.

  Args:
    opening: `first_sentence` is that of the column `context`, or else the first fact. The others
      are `half`, `none` and `all` of the facts.
    template: The doctor's prompt.
  """

  writes_prompt = True

  def __init__(
    self, *, opening: str = "first_sentence", template: str = "{opening}\n\n{question}\n{options}"
  ) -> None:
    choose("patient_cases.opening", opening, dict.fromkeys(_OPENINGS))
    if not {"question"} <= {*_PLACEHOLDER.findall(template)} <= {"opening", "question", "options"}:
      raise UserError(
        "patient_cases.template must have {question}, and may also have {opening} and {options}."
      )
    self._opening, self._template = opening, template

  def split_key(self, row: Mapping[str, Any]) -> str:
    """All questions on one patient share a split."""
    return "\n".join(_facts(row.get("facts")))

  def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
    for name in ("facts", "question"):
      if name not in row:
        raise UserError(f"a case needs the column `{name}`. This row has {', '.join(row)}.")
    if not (facts := _facts(row["facts"])):
      raise OddRow("no facts")
    if not (isinstance(question := row["question"], str) and question.strip()):
      raise OddRow("no question")
    if (lettered := multiple_choice(row)) is None:
      raise OddRow("a key that names no single option")
    shown = {"first_sentence": 1, "half": len(facts) // 2, "none": 0, "all": len(facts)}
    count = shown[self._opening]
    opening = " ".join(facts[:count])
    if self._opening == "first_sentence" and (sentence := _first_sentence(row.get("context"))):
      opening, count = sentence, 0
    case = Case(facts, question, lettered["options"], opening, count)
    texts = {"opening": opening, "question": question, "options": case.listed_options}
    prompt = _PLACEHOLDER.sub(lambda found: texts[found[1]], self._template).strip()
    return {**lettered, **vars(case), "prompt": prompt}


def _facts(given: Any) -> tuple[str, ...]:
  """Takes a list, or text with a fact on each line, and drops numbers that count them."""
  given = given.splitlines() if isinstance(given, str) else [] if given is None else given
  if not (isinstance(given, list | tuple) and all(isinstance(fact, str) for fact in given)):
    raise UserError("`facts` must be a list of texts, or one text with a fact on each line.")
  return tuple(filter(None, (re.sub(r"^\d+[.)]\s+", "", fact.strip()) for fact in given)))


def _first_sentence(context: Any) -> str:
  if isinstance(context, str):
    context = re.split(r"(?<!\b[MD][rs]\.)(?<!\bMrs\.)(?<=[.!?])\s+(?=[A-Z])", context)
  return str(context[0]).strip() if isinstance(context, list) and context else ""
