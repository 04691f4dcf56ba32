"""Reads files in which people or a checker have labelled the steps of given solutions."""

import re
from typing import Any

from ml_collections import ConfigDict

from rl_lm.data.columns import ANSWER_FIELDS, is_blank
from rl_lm.errors import UserError
from rl_lm.recipes.stc.markup import as_one_step, split_steps

# The column that it writes: for each step, its text and 1 for right, 0 for wrong or None.
LABELLED = "labelled_steps"

_MR_MATH = "model_output_solution_first_error_step"
_STEP_COLUMNS = ("steps", "model_output_step_format")
_LABEL_COLUMNS = ("mistake_index", _MR_MATH, "labels")
_NO_MISTAKE = ("n/a", "none", "null", "-1")


class LabelledSteps:
  """A row function whose rows ask for the first wrong step, from 1, or 0 if there is none.

  Where only the first wrong step is labelled, those before it are right, and those after it are
  left out. A row with neither a list of steps nor labels stays as it is, so sets can be mixed.

  Args:
    steps_field: A list of texts, or one text with a step on each line.
    label_field: The number of the first wrong step, or a list with a label for every step.
    counts_from: The number of the first step. MR-MATH's column always counts from 1.
    config: Names the column of answers.
  """

  def __init__(
    self,
    *,
    steps_field: str = "",
    label_field: str = "",
    counts_from: int = 0,
    config: ConfigDict | None = None,
  ) -> None:
    if counts_from not in (0, 1):
      raise ValueError(f"labelled_steps.counts_from must be 0 or 1, but is {counts_from}.")
    if config and "inference" not in config.eval.collector:
      raise ValueError("only eval.collector=inference critiques labelled steps. Use --config=stc.")
    self._steps = (steps_field,) if steps_field else _STEP_COLUMNS
    self._labels = (label_field,) if label_field else _LABEL_COLUMNS
    self._counts_from, self._named = counts_from, bool(label_field)
    self._answer = (config.data.answer_field if config else "") or "answer"

  def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
    steps_column, label_column = (
      next((name for name in names if name in row), "") for names in (self._steps, self._labels)
    )
    if label_column == "labels" and not (self._named or isinstance(row["labels"], list)):
      label_column = ""  # A single label more likely grades the whole solution.
    has_steps = any(isinstance(row.get(name), list) for name in self._steps + _STEP_COLUMNS)
    if not (label_column or has_steps):
      return row
    if not (steps_column and label_column):
      raise UserError(
        f"it needs the steps in {' or '.join(self._steps)}, and the labels in "
        f"{' or '.join(self._labels)}. Set labelled_steps.steps_field and .label_field to two "
        f"of: {', '.join(row)}."
      )
    steps = _read_steps(row[steps_column], steps_column)
    labels = self._read_labels(row[label_column], label_column, len(steps))
    # The row's own answers are to the problem, and would pass for rivals of this one.
    kept = {name: value for name, value in row.items() if name.lower() not in ANSWER_FIELDS}
    return kept | {
      self._answer: str(labels.index(0) + 1 if 0 in labels else 0),
      LABELLED: [list(pair) for pair in zip(steps, labels, strict=False)],
    }

  def _read_labels(self, value: Any, column: str, count: int) -> list[int | None]:
    if isinstance(value, list):
      if len(value) != count or any(label not in (0, 1, None) for label in value):
        raise UserError(
          f"{column!r} is {value!r:.60}, but must have 1, 0 or null for each of {count} steps."
        )
      return [None if label is None else int(label) for label in value]
    text = str(value).strip().lower().removesuffix(".0")  # pandas, in a column with a blank.
    if is_blank(value) or text in _NO_MISTAKE:
      return [1] * count
    first = 1 if column == _MR_MATH else self._counts_from
    if not (re.fullmatch("[0-9]{1,9}", text) and first <= int(text) < first + count):
      raise UserError(
        f"{column!r} is {value!r:.40}, but the steps count from {first} to {first + count - 1}. "
        "Check labelled_steps.counts_from. With no wrong step, leave it empty or write -1."
      )
    return [*[1] * (int(text) - first), 0]


def _read_steps(value: Any, column: str) -> list[str]:
  """MR-MATH gives each step as a list of lines."""
  steps = split_steps(value) if isinstance(value, str) else value
  lines = [s if isinstance(s, list) else [s] for s in steps] if isinstance(steps, list) else []
  if not lines or not all(isinstance(line, str) for step in lines for line in step):
    raise UserError(f"{column!r} is {value!r:.60}, but must be a list of one or more texts.")
  return [as_one_step("\n".join(step)) for step in lines]
