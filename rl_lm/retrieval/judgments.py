"""Reads which documents are relevant to a query: from qrels files, or from a row's column."""

import json
import os
import re
from typing import Any

from rl_lm.data.columns import is_blank
from rl_lm.data.streams import read_lines
from rl_lm.errors import UserError

# It numbers the queries by their place in their file, and its best grade is 1.
_CRANFIELD = "cranqrel"
_CRANFIELD_GAINS = {1: 4, 2: 3, 3: 2, 4: 1}
_GRADE = re.compile(r"[-+]?\d{1,6}(\.0*)?")


def is_cranfield(path: str) -> bool:
  """Whether the file is Cranfield's own, which only its name can tell."""
  return os.path.basename(path).removesuffix(".gz") == _CRANFIELD


def read_qrels(path: str) -> dict[str, dict[str, int]]:
  """Returns each query's documents with their gains, from TREC's four columns or BEIR's three."""
  judged: dict[str, dict[str, int]] = {}
  for number, line in enumerate(read_lines(path), 1):
    # BEIR's ids may hold spaces.
    cells = [cell.strip() for cell in line.split("\t")] if line.count("\t") >= 2 else line.split()
    if not any(cells) or (not judged and cells[-1] in ("score", "relevance", "grade")):
      continue
    if len(cells) not in (3, 4) or not _GRADE.fullmatch(cells[-1]):
      raise UserError(
        f"{path}:{number}: expected a query's id, perhaps an iteration, a document's id and a "
        f"whole number, but found {line.strip()!r:.60}."
      )
    grade = int(float(cells[-1]))
    gain = _CRANFIELD_GAINS.get(grade, 0) if is_cranfield(path) else grade
    if judged.setdefault(cells[0], {}).setdefault(cells[-2], gain) != gain:
      raise UserError(f"{path}:{number}: an earlier line gives this pair another grade.")
  return judged


def gains_of(relevant: Any) -> dict[str, int]:
  """Returns the gains above 0 in a cell: ids with grades, a list of ids, or either as text."""
  if isinstance(relevant, str):
    try:
      is_json = relevant.lstrip().startswith(("[", "{"))
      relevant = json.loads(relevant) if is_json else relevant.replace(",", " ").split()
    except ValueError as error:
      raise UserError(f"`relevant` is not valid JSON ({error}).") from None
  if is_blank(relevant):
    return {}
  if not isinstance(relevant, dict):
    names = relevant if isinstance(relevant, list | tuple) else [relevant]
    if not all(type(name) in (str, int) for name in names):
      raise UserError(f"`relevant` must list ids, or map them to grades, but is {names!r:.60}.")
    relevant = dict.fromkeys(names, 1)
  # Parquet gives every row the keys of all.
  grades = {str(name): str(grade) for name, grade in relevant.items() if grade is not None}
  if not all(map(_GRADE.fullmatch, grades.values())):
    raise UserError(f"The grades in `relevant` must be whole numbers, but are {relevant!r:.60}.")
  return {name: gain for name, grade in grades.items() if (gain := int(float(grade))) > 0}
