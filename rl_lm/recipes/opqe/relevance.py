"""What a row asks for, and what counts as finding it: judged documents, or an answer's words."""

import ast
import contextlib
import dataclasses
import functools
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from rl_lm.data.columns import get, is_scalar
from rl_lm.errors import UserError
from rl_lm.retrieval.judgments import gains_of
from rl_lm.types import Example

_QUERY_COLUMNS = ("query", "question")


@dataclasses.dataclass(frozen=True)
class Need:
  """A query, with either the `gains` of its relevant documents or the `answers` to be found."""

  query: str
  gains: dict[str, int]
  answers: tuple[str, ...]

  @classmethod
  def of(cls, example: Example, query_field: str = "") -> "Need":
    """Reads a row. Its prompt may hold other wording, so a column with the query comes first."""
    fields, names = example.fields, [query_field] if query_field else _QUERY_COLUMNS
    query: Any = next((x for name in names if is_scalar(x := get(dict(fields), name))), None)
    if query is None and query_field:
      raise UserError(f"{example.id} has no text in {query_field!r}, the retrieval.query_field.")
    query = example.prompt if query is None else query
    if isinstance(query, list | tuple):
      query = next((m["content"] for m in reversed(query) if m["role"] == "user"), "")
    try:
      gains = gains_of(fields.get("relevant"))
    except UserError as error:
      raise UserError(f"{example.id}: {error}") from None
    given = (example.answer, fields.get("answer"), fields.get("answers"))
    words = (_words(str(x)) for cell in given for x in _listed(cell) if is_scalar(x))
    answers = tuple(dict.fromkeys(filter(str.strip, words)))
    if not (gains or answers):
      raise UserError(
        f"{example.id} has nothing to find. Give it the ids of documents in a column `relevant`, "
        "or `answers` that a document must contain. For a BEIR or TREC folder, name the data as "
        "collection:FOLDER@train."
      )
    return cls(str(query), gains, () if gains else answers)

  def is_answered_by(self, text: str) -> bool:
    """Whether it has the words of an answer in a row, whatever their case and punctuation."""
    return any(answer in _words(text) for answer in self.answers)


def _listed(cell: Any) -> Sequence[Any]:
  """A table holds a list as text, written by JSON or by Python."""
  if isinstance(cell, str) and cell.lstrip().startswith("["):
    for parse in (json.loads, ast.literal_eval):
      with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return list(parse(cell.strip()))
  return cell if isinstance(cell, list | tuple) else [cell]


@functools.lru_cache(2**16)
def _words(text: str) -> str:
  words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
  return f" {' '.join(words)} "
