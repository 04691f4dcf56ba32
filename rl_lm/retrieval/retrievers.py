"""Frozen retrievers: BM25 and dense vectors. Any thread may search."""

import hashlib
import json
import re
import threading
import uuid
from collections.abc import Callable, Sequence
from logging import WARNING, getLogger
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from absl import logging

from rl_lm.checkpoints import bucket
from rl_lm.errors import UserError, choose, suggest
from rl_lm.extras import library
from rl_lm.retrieval.corpus import Document
from rl_lm.rollout.embedders import POLICY, Embedder

_WORD = re.compile(r"\w+")
_DOCUMENTS_AT_ONCE = 4096
_SCORES_AT_ONCE = 2**26


class Hit(NamedTuple):
  """A document that was found."""

  document: Document
  score: float


class Retriever(Protocol):
  """Returns for each query at most `k` hits, the best first."""

  def __call__(self, queries: Sequence[str], k: int) -> list[list[Hit]]: ...


def make_retriever(
  documents: Sequence[Document],
  name: str = "bm25",
  *,
  key: str = "the retriever",
  language: str = "english",
  k1: float = 0.9,
  b: float = 0.4,
  **dense: Any,
) -> Retriever:
  """Returns `BM25` for `bm25`, and else `Dense` with that embedder. Errors name `key`."""
  if name == "bm25":
    return BM25(documents, language=language, k1=k1, b=b)
  return Dense(documents, name, key=key, **dense)


class BM25:
  """Lucene's BM25, by bm25s. A repeated word counts each time, and a score of 0 is no hit.

  Args:
    documents: The corpus, which is indexed at once.
    language: Whose Snowball stemmer and stop words to use. With none, words are only lower-cased.
    k1: How slowly a word's count in a document saturates.
    b: How far a document's length discounts it.
  """

  def __init__(
    self,
    documents: Sequence[Document],
    *,
    language: str = "english",
    k1: float = 0.9,
    b: float = 0.4,
  ) -> None:
    if k1 < 0 or not 0 <= b <= 1:
      raise UserError(f"BM25 needs k1 >= 0 and b from 0 to 1, but they are {k1} and {b}.")
    bm25s = library("bm25s", "retrieval")
    getLogger("bm25s").setLevel(WARNING)  # It sets itself to DEBUG.
    self._stemmer, self._stop_words = None, frozenset[str]()
    if language:
      if language not in (known := library("Stemmer", "retrieval").algorithms()):
        raise UserError(f"BM25 has no stemmer for {language!r}. {suggest(language, known)}")
      self._stemmer = library("Stemmer", "retrieval").Stemmer(language)
      suffix = "EN" if language == "english" else language.upper()
      self._stop_words = frozenset(getattr(bm25s.stopwords, f"STOPWORDS_{suffix}", ()))
    self._stemming = threading.Lock()  # A stemmer has state.
    self._documents, self._scale = documents, k1 + 1  # bm25s leaves that factor out.
    terms = [self.terms(document.contents) for document in documents]
    if not any(terms):
      raise UserError("The corpus has no words for BM25 to index.")
    self._index = bm25s.BM25(k1=k1, b=b, method="lucene")
    self._index.index(terms, show_progress=False)

  def terms(self, text: str) -> list[str]:
    """Returns a text's words as they are indexed."""
    words = [word for word in _WORD.findall(text.lower()) if word not in self._stop_words]
    with self._stemming:
      return self._stemmer.stemWords(words) if self._stemmer else words

  def __call__(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
    found = []
    for terms in map(self.terms, queries):
      scores = self._scale * self._index.get_scores(terms) if terms else np.zeros(0)
      found.append([hit for hit in _best(self._documents, scores, k) if hit.score > 0])
    return found


class Dense:
  """Exact search among the documents' vectors, which are computed at the first search.

  Args:
    documents: The corpus.
    encoder: A sentence encoder's hub id or folder, or the user's `(texts) -> vectors`.
    key: The config key that names it, for errors.
    similarity: `cosine` or `dot`.
    query_prefix: Goes before each query, as E5's `query: ` does.
    document_prefix: Goes before each document.
    cache: A local folder that keeps the vectors, under the texts and the encoder's name.
  """

  def __init__(
    self,
    documents: Sequence[Document],
    encoder: str | Callable[[list[str]], Any],
    *,
    key: str = "the retriever",
    similarity: str = "cosine",
    query_prefix: str = "",
    document_prefix: str = "",
    cache: str = "",
  ) -> None:
    if encoder == POLICY:
      raise UserError(f"{key} must be frozen, so it cannot be the policy. Name bm25 or an encoder.")
    if cache and (bucket.holds(cache) or not isinstance(encoder, str)):
      raise UserError(f"The cache of {key} needs a local folder, and an encoder given by name.")
    self._normalizes = choose("similarity", similarity, {"cosine": True, "dot": False})
    self._embedder, self._encoder = Embedder(key, encoder), encoder
    self._documents, self._cache = documents, cache
    self._query_prefix, self._document_prefix = query_prefix, document_prefix
    self._vectors: np.ndarray | None = None
    self._indexing = threading.Lock()

  def __call__(self, queries: Sequence[str], k: int) -> list[list[Hit]]:
    asked = [query for query in dict.fromkeys(queries) if query.strip()]
    found: dict[str, list[Hit]] = {}
    size = max(_SCORES_AT_ONCE // len(self._documents), 1)
    for start in range(0, len(asked), size):
      part = asked[start : start + size]
      vectors = self._scaled(self._embed([self._query_prefix + query for query in part]))
      for query, scores in zip(part, vectors @ self._index().T, strict=True):
        found[query] = _best(self._documents, scores, k)
    return [found.get(query, []) for query in queries]

  def _embed(self, texts: list[str]) -> np.ndarray:
    starts = range(0, len(texts), _DOCUMENTS_AT_ONCE)
    if len(starts) > 1:
      logging.warning("Embedding %d texts, which may take long.", len(texts))
    parts = (self._embedder.on_this_host(texts[i : i + _DOCUMENTS_AT_ONCE]) for i in starts)
    return np.concatenate([part.astype(np.float32) for part in parts])

  def _scaled(self, vectors: np.ndarray) -> np.ndarray:
    if not self._normalizes:
      return vectors
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

  def _index(self) -> np.ndarray:
    with self._indexing:
      if self._vectors is None:
        texts = [self._document_prefix + document.contents for document in self._documents]
        self._vectors = self._scaled(self._cached(texts) if self._cache else self._embed(texts))
      return self._vectors

  def _cached(self, texts: list[str]) -> np.ndarray:
    digest = hashlib.sha256()
    for text in (self._encoder, *texts):
      digest.update(json.dumps(text).encode())
    path = Path(self._cache).expanduser() / f"{digest.hexdigest()[:32]}.npy"
    try:
      return np.load(path)
    except (OSError, ValueError, EOFError):  # It is missing, or damaged.
      vectors = self._embed(texts)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.npy")  # Hosts and runs may share the folder.
    try:
      path.parent.mkdir(parents=True, exist_ok=True)
      np.save(partial, vectors)
      partial.replace(path)
    except OSError as error:
      logging.warning("Cannot keep the corpus's vectors in %s: %s", path.parent, error)
    return vectors


def _best(documents: Sequence[Document], scores: np.ndarray, k: int) -> list[Hit]:
  """Ties go to the earlier document, also at the cut."""
  if k < 1:
    raise UserError(f"A search must ask for at least 1 document, not {k}.")
  least = np.partition(scores, -k)[-k] if k < len(scores) else -np.inf
  places = np.flatnonzero(scores >= least)
  places = places[np.argsort(-scores[places], kind="stable")[:k]]
  return [Hit(documents[i], float(scores[i])) for i in places.tolist()]
