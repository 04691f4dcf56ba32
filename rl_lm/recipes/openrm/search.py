"""The judge's environment: a search tool for each corpus, and a cap on the calls."""

import functools
import hashlib
import json
import random
import re
from collections.abc import Callable, Iterator, Sequence

from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.recipes.openrm import facts
from rl_lm.recipes.openrm.rows import without_tags
from rl_lm.retrieval import Document, make_retriever, read_corpus
from rl_lm.rollout.tool_schemas import BadCall
from rl_lm.rollout.tools import BRIEFING, Tools, calls_in
from rl_lm.types import Example, Messages

_ONLY_NAME = "search"
_NAMED = re.compile(r"(?:\A|,)\s*([A-Za-z_]\w*)=")
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"(?:[\u3001-\u9fff]|[^\s\u3001-\u9fff]{1,32})\s*")
_ENDS = ".!?\u3002"


class Search(Tools):
  """Gives each corpus a tool of its name, which takes a `query` and returns passages.

  Args:
    corpora: `NAME=SOURCE,NAME=SOURCE`, or one source, whose tool is then `search`.
    calls: The most in an episode, malformed ones included. One more ends it with no verdict. At 0
      the judge is told of no tools.
    passages: How many a call returns.
    words: Documents are cut into passages of at most so many words, and the title.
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
    check_at_least(0, "search", calls=calls)
    check_at_least(1, "search", passages=passages, words=words)
    if ":" in retriever:  # A workdir's own config may set this key, so it must not name code.
      raise UserError(f"search.retriever is {retriever!r}. Name bm25, a hub id or a folder.")
    self.calls, self._count, self._unrelated = calls, passages, unrelated
    self.corpora = {name: list(_passages(_read(source), words)) for name, source in _named(corpora)}
    # Indexed now: within a call, a missing library would only be shown to the model.
    self._retrievers = {
      name: make_retriever(found, retriever, key="search.retriever", language=language)
      for name, found in self.corpora.items()
    }
    for name in self.corpora:
      self.retrieved(name, "a probe")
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

  def retrieved(self, name: str, query: str) -> list[Document]:
    """Returns the best passages of one corpus."""
    return [hit.document for hit in self._retrievers[name]([query], self._count)[0]]

  @functools.cached_property
  def digest(self) -> str:
    """Sums up the corpora's contents."""
    found = hashlib.sha256()
    for name, passages in self.corpora.items():
      for passage in passages:
        found.update(json.dumps([name, *passage]).encode())
    return found.hexdigest()

  def _tool(self, name: str) -> Callable[[str], str]:
    def search(query: str) -> str:
      if not query.strip():
        raise BadCall("The query is empty.")
      found = "\n\n".join(passage.contents for passage in self._shown(name, query))
      return without_tags(found) or "Nothing found."

    search.__name__, search.__doc__ = name, "Searches these documents."
    return search

  def _shown(self, name: str, query: str) -> list[Document]:
    if not self._unrelated:
      return self.retrieved(name, query)
    passages = self.corpora[name]
    return random.Random(ascii(query)).sample(passages, min(self._count, len(passages)))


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
  """Each keeps the title, and ends with a sentence if one ends in its second half."""
  for document in documents:
    words, start = _WORD.findall(document.text or document.title), 0
    while start < len(words):
      end = start + size
      if end < len(words):
        ends = (i for i in range(end, start + size // 2, -1) if words[i - 1].rstrip()[-1] in _ENDS)
        end = next(ends, end)
      yield document._replace(text=" ".join("".join(words[start:end]).split()))
      start = end
