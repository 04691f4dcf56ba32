"""Turns the rows of a data set into examples."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator

from absl import logging

from rl_lm.data import tfds
from rl_lm.data.columns import Wanted
from rl_lm.data.files import find_files, read_file
from rl_lm.data.rows import Row
from rl_lm.data.store import Examples
from rl_lm.data.values import read_answer, read_prompt
from rl_lm.errors import UserError
from rl_lm.types import Example

_ROWS_THAT_SHOW_COLUMNS = 1000
# Published sets have a few broken rows. More than this suggests the wrong column or a damaged file.
_MOST_DROPPED = 0.05


def read_examples(
  source: str | os.PathLike[str],
  *,
  prompt_field: str = "",
  answer_field: str = "",
  require_answer: bool = True,
  is_readable: Callable[[str], bool] = bool,
) -> Examples:
  """Reads a whole data set, and raises a `UserError` with the file and line of a fault.

  Args:
    source: JSONL, JSON, CSV, TSV or Parquet files, as paths or globs with commas between them, or
      `tfds:NAME/SPLIT`.
    prompt_field: The column of prompts, in which dots reach nested fields, or a template such as
      `{context} {question}`. Empty means the first usual name that the data has.
    answer_field: The column of answers, likewise.
    require_answer: Whether rows without an answer are dropped, with a warning, and a file with
      many of them refused. If not, their answer is None.
    is_readable: Tells whether a required answer is of use. One that is not counts as missing.
  """
  source, wanted = os.fspath(source), Wanted(prompt_field, answer_field, require_answer)
  if source.startswith(tfds.PREFIX):
    return Examples(_examples(source, source, tfds.read_tfds(source), wanted, is_readable))
  return Examples(
    example
    for label, path in find_files(source).items()
    for example in _examples(path, label, read_file(path, wanted.recognise), wanted, is_readable)
  )


def _examples(
  source: str, label: str, rows: Iterable[Row], wanted: Wanted, is_readable: Callable[[str], bool]
) -> Iterator[Example]:
  rows = iter(rows)
  first = list(itertools.islice(rows, _ROWS_THAT_SHOW_COLUMNS))
  if not first:
    raise UserError(f"{source} has no rows. Give a data set with at least one.")
  prompt_name, answer_name = wanted.find(source, first)
  total, dropped, first_fault = 0, 0, ""
  for row in itertools.chain(first, rows):
    total += 1
    try:
      prompt = read_prompt(row, prompt_name)
      answer = read_answer(row, answer_name, wanted.require_answer) if answer_name else None
    except UserError as error:
      raise UserError(f"{source}:{row.place}: {error}") from None
    if not wanted.require_answer or (answer is not None and is_readable(answer)):
      yield Example(f"{label}:{row.place}", prompt, answer, row.fields)
    elif (dropped := dropped + 1) == 1:
      fault = "missing or empty" if answer is None else f"unreadable ({answer[-60:]!r})"
      first_fault = f"{source}:{row.place}: the answer {answer_name!r} is {fault}"
  if dropped == total or dropped > max(1, _MOST_DROPPED * total):
    raise UserError(
      f"{first_fault}. {dropped} of the {total} rows have no usable answer, too many to drop. "
      "Check data.answer_field, or mend or remove them."
    )
  if dropped:
    logging.warning(
      "Dropped %d of %d rows with no usable answer, starting with %s.", dropped, total, first_fault
    )
