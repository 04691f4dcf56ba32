"""The judge's environment: a search tool for each corpus, and a cap on the calls."""

import functools
import hashlib
import json
import random
import re
from collections.abc import Callable, Iterator, Sequence

from rl_lm.errors import UserError
from rl_lm.recipes.openrm import facts
from rl_lm.retrieval import Document, Retriever, make_retriever, read_corpus
from rl_lm.rollout.tool_schemas import BadCall
from rl_lm.rollout.tools import BRIEFING, Tools, calls_in
from rl_lm.types import Example, Messages

_ONLY_NAME = "search"
_NAMED = re.compile(r"(?:\A|,)\s*([A-Za-z_]\w*)=")


class Search(Tools):
  """Gives each corpus a tool of its name, which takes a `query` and returns passages.

  Args:
    corpora: `NAME=SOURCE,NAME=SOURCE`, or one source, whose tool is then `search`.
    calls: The most in an episode, malformed ones included. One more ends it with no verdict. At 0
      the judge is told of no tools.
    passages: How many a call returns.
    words: Documents are cut into passages of at most so many words.
    retriever: `bm25`, or a sentence encoder's hub id or folder.
    language: That of BM25's stemmer and stop words, or none.
    unrelated: Returns random passages instead, to test whether a judge reads what it finds.
    briefing: As for `Tools`.

  Attributes:
    corpora: The passages by tool. Each has the id of its document.
  """

  def __init__(
    self,
    corpora: str = "",
    *,
    calls: int = 3,
    passages: int = 3,
    words: int = 100,
    retriever: str = "bm25",
    language: str = "english",
    unrelated: bool = False,
    briefing: str = BRIEFING,
  ) -> None:
    if calls < 0 or min(passages, words) < 1:
      raise UserError(
        "search.calls must be at least 0, and search.passages and search.words at least 1, but "
        f"they are {calls}, {passages} and {words}."
      )
    if ":" in retriever:  # A workdir's own config may set this key, so it must not name code.
      raise UserError(f"search.retriever is {retriever!r}. Name bm25, a hub id or a folder.")
    self.calls, self._count, self._unrelated = calls, passages, unrelated
    self.corpora = {name: list(_passages(_read(source), words)) for name, source in _named(corpora)}
    # Indexed now: within a call, a missing library would only be shown to the model.
    self._retrievers: dict[str, Retriever] = {
      name: make_retriever(found, retriever, key="search.retriever", language=language)
      for name, found in (self.corpora.items() if calls else ())
    }
    for retrieve in self._retrievers.values():
      retrieve(["a probe"], 1)
    super().__init__(
      [self._tool(name) for name in self.corpora],
      timeout=0,
      workers=1,
      calls_per_turn=max(calls, 1),
      briefing=briefing if calls else "",
    )

  def __call__(self, example: Example, turns: Sequence[str]) -> Messages | None:
    within_cap = sum(len(calls_in(turn)) for turn in turns) <= self.calls
    return super().__call__(example, turns) if within_cap else None

  @functools.cached_property
  def digest(self) -> str:
    """Sums up the corpora's contents."""
    found = hashlib.sha256()
    for name, passages in self.corpora.items():
      for passage in passages:
        found.update(json.dumps([name, passage.id, passage.text]).encode())
    return found.hexdigest()

  def _tool(self, name: str) -> Callable[[str], str]:
    def search(query: str) -> str:
      if not query.strip():
        raise BadCall("The query is empty.")
      return "\n\n".join(passage.text for passage in self._find(name, query)) or "Nothing found."

    search.__name__, search.__doc__ = name, "Searches these documents."
    return search

  def _find(self, name: str, query: str) -> list[Document]:
    if self._unrelated:
      passages = self.corpora[name]
      return random.Random(ascii(query)).sample(passages, min(self._count, len(passages)))
    return [hit.document for hit in self._retrievers[name]([query], self._count)[0]]


def _named(corpora: str) -> list[tuple[str, str]]:
  unnamed, *parts = _NAMED.split(corpora.strip())
  found = list(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))
  found = found or [(_ONLY_NAME, unnamed)]
  if (unnamed and parts) or len(dict(found)) < len(found) or not all(dict(found).values()):
    raise UserError(
      f"search.corpora is {corpora!r}. Name the documents to search, as FILE_OR_FOLDER or as "
      "wiki=FILE,papers=FOLDER, each under its own name."
    )
  return found


def _read(source: str) -> list[Document]:
  return facts.corpus(source) if source.startswith("task:") else read_corpus(source)


def _passages(documents: Sequence[Document], size: int) -> Iterator[Document]:
  """A document's passages are equally long, so that none is a stub."""
  for document in documents:
    words = document.contents.split()
    count = -(-len(words) // size)
    for part in range(count):
      own = words[part * len(words) // count : (part + 1) * len(words) // count]
      yield Document(document.id, " ".join(own))
