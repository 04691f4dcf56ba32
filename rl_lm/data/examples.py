"""Turns the rows of a data set into examples."""

import itertools
import os
from collections.abc import Iterable, Iterator

from rl_lm.data import tfds
from rl_lm.data.columns import Wanted
from rl_lm.data.files import find_files, read_file
from rl_lm.data.rows import Row
from rl_lm.data.store import Examples
from rl_lm.data.values import read_answer, read_prompt
from rl_lm.errors import UserError
from rl_lm.types import Example

_ROWS_THAT_SHOW_COLUMNS = 1000


def read_examples(
  source: str | os.PathLike[str],
  *,
  prompt_field: str = "",
  answer_field: str = "",
  require_answer: bool = True,
) -> Examples:
  """Reads a whole data set, and raises a `UserError` with the file and line of a fault.

  Args:
    source: JSONL, JSON, CSV, TSV or Parquet files, as paths or globs with commas between them, or
      `tfds:NAME/SPLIT`.
    prompt_field: The column of prompts, in which dots reach nested fields, or a template such as
      `{context} {question}`. Empty means the first usual name that the data has.
    answer_field: The column of answers, likewise.
    require_answer: Whether a row without an answer is a fault. If not, its answer is None.
  """
  source, wanted = os.fspath(source), Wanted(prompt_field, answer_field, require_answer)
  if source.startswith(tfds.PREFIX):
    return Examples(_examples(source, source, tfds.read_tfds(source), wanted))
  return Examples(
    example
    for label, path in find_files(source).items()
    for example in _examples(path, label, read_file(path, wanted.recognise), wanted)
  )


def _examples(source: str, label: str, rows: Iterable[Row], wanted: Wanted) -> Iterator[Example]:
  rows = iter(rows)
  first = list(itertools.islice(rows, _ROWS_THAT_SHOW_COLUMNS))
  if not first:
    raise UserError(f"{source} has no rows. Give a data set with at least one.")
  prompt_name, answer_name = wanted.find(source, first)
  for row in itertools.chain(first, rows):
    try:
      prompt = read_prompt(row, prompt_name)
      answer = read_answer(row, answer_name, wanted.require_answer) if answer_name else None
    except UserError as error:
      raise UserError(f"{source}:{row.place}: {error}") from None
    yield Example(f"{label}:{row.place}", prompt, answer, row.fields)
