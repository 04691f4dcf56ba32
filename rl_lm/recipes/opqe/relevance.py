"""What a row asks for, and what counts as finding it: judged documents, or an answer's words."""

import dataclasses
import functools
import re
import unicodedata

from rl_lm.data.columns import is_scalar
from rl_lm.errors import UserError
from rl_lm.retrieval.judgments import gains_of
from rl_lm.types import Example


@dataclasses.dataclass(frozen=True)
class Need:
  """A query, with either the `gains` of its relevant documents or the `answers` to be found."""

  query: str
  gains: dict[str, int]
  answers: tuple[str, ...]

  @classmethod
  def of(cls, example: Example) -> "Need":
    """The query is the prompt, or a chat's last message from the user."""
    query, fields = example.prompt, example.fields
    if not isinstance(query, str):
      query = next((m["content"] for m in reversed(query) if m["role"] == "user"), "")
    try:
      gains = gains_of(fields.get("relevant"))
    except UserError as error:
      raise UserError(f"{example.id}: {error}") from None
    given = example.answer or fields.get("answers") or fields.get("answer")
    listed = given if isinstance(given, list | tuple) else [given]
    answers = tuple(words for x in listed if is_scalar(x) and (words := _words(str(x))).strip())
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


@functools.lru_cache(2**16)
def _words(text: str) -> str:
  words = re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
  return f" {' '.join(words)} "
