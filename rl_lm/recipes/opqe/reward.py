"""Rewards a response by what a frozen retriever finds with it, and sums up an evaluation."""

import functools
import hashlib
import statistics
from collections.abc import Sequence
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from rl_lm.config import options_of
from rl_lm.data.columns import PLACEHOLDER
from rl_lm.errors import UserError, choose
from rl_lm.extras import library
from rl_lm.recipes.opqe import responses
from rl_lm.recipes.opqe.relevance import Need
from rl_lm.retrieval import Document, Retriever, make_retriever, read_corpus
from rl_lm.retrieval.measures import Measure, evaluate
from rl_lm.rollout.seams import Handle
from rl_lm.types import Example, Group, Outcome, Score
from rl_lm.user_code import resolve

STAIRCASE = "staircase"
# By the rank of the first relevant document. The format's terms are added, since a malformed
# response that got 0 would beat an honest miss.
_STAIRS = {5: 5.0, 20: 4.0, 50: 2.0, 100: 1.0, 1000: 0.5, 3000: 0.1}
_MISSED, _WELL_FORMED, _MALFORMED = -3.5, 1.0, -4.0


def staircase(rank: int | None) -> float:
  """Returns the reward of a well-formed response whose first relevant document has this rank."""
  return _WELL_FORMED + next((x for k, x in _STAIRS.items() if rank and rank <= k), _MISSED)


class RetrievalReward:
  """A measure of the ranking that the response leads to. docs/opqe.md describes the options."""

  def __init__(
    self,
    *,
    config: ConfigDict,
    keep_query: bool = True,
    measure: str = "ndcg@10",
    report: str = "ndcg@10, recall@100",
    require_think: bool = False,
    query_field: str = "",
    corpus: str = "",
    skip_own_id: bool = False,
    ranker: str = "",
    retriever: str = "bm25",
    language: str = "english",
    k1: float = 0.9,
    b: float = 0.4,
    similarity: str = "cosine",
    query_prefix: str = "",
    document_prefix: str = "",
    cache: str = "",
  ) -> None:
    library("pytrec_eval", "retrieval")
    formats = {"free": responses.read_free, "tags": responses.read_tagged}
    read = choose("reward.answer_format", config.reward.answer_format, formats)
    self._read = functools.partial(read, require_think=require_think)
    self._config, self._query_field = config, query_field
    has_writer = any(map(options_of(config, "writer").get, ("model", "factory")))
    if has_writer and "outside_writer" not in config.eval.collector:
      raise UserError("Only eval.collector=outside_writer asks the writer that is named. Set it.")
    if ranker and retriever != "bm25":
      raise UserError("retrieval.ranker takes the place of retrieval.retriever. Set only one.")
    self._trained = None if measure == STAIRCASE else Measure.named("retrieval.measure", measure)
    self._reported = [Measure.named("retrieval.report", name) for name in report.split(",")]
    self._found = Measure("hit", self._reported[0].depth)
    self._measures = [*self._reported, self._found, self._trained or Measure("hit", max(_STAIRS))]
    self._keep_query, self._corpus, self._skip_own_id = keep_query, corpus, skip_own_id
    self._ranker = resolve("retrieval.ranker", ranker, {}) if ranker else None
    self.needs_timeout = bool(ranker)  # Embedding a corpus may take hours.
    self._make = functools.partial(
      make_retriever,
      name=retriever,
      key="retrieval.retriever",
      language=language,
      k1=k1,
      b=b,
      similarity=similarity,
      query_prefix=query_prefix,
      document_prefix=document_prefix,
      cache=cache,
    )
    self._corpora: dict[str, dict[str, Document]] = {}
    self._bases: dict[str, dict[str, float]] = {}
    self._retrievers: dict[str, Retriever] = {}

  def __call__(self, episodes: Group) -> list[Score]:
    texts = [self._read(episode.text) for episode in episodes]
    scores: dict[int, Score] = {}
    for name in dict.fromkeys(episode.example.id for episode in episodes):
      places = [place for place, episode in enumerate(episodes) if episode.example.id == name]
      found = self._scores(episodes[places[0]].example, [texts[place] for place in places])
      scores.update(zip(places, found, strict=True))
    return [scores[place] for place in range(len(episodes))]

  def check_examples(self, examples: Sequence[Example]) -> None:
    """Reads and indexes the corpora, and refuses rows that no search could satisfy."""
    judged, missing, own = 0, [], []
    for example in examples:
      need = self._need(example)
      if need.answers or not self._ranker:
        documents = self._documents(example)
        judged += len(need.gains)
        missing += [(name, example.id) for name in need.gains if name not in documents]
        if (same := documents.get(_own_id(example))) and same.text == need.query:
          own.append(example.id)
    if own and not self._skip_own_id:
      logging.warning(
        "%d queries, such as %s, are also documents, and will find themselves. BEIR leaves those "
        "hits out, as retrieval.skip_own_id=true does.",
        *(len(own), own[0]),
      )
    if missing:
      fault = "The corpus lacks %d of %d relevant documents, such as %r of %s."
      if len(missing) == judged:
        raise UserError(f"{fault % (judged, judged, *missing[0])} Is it the right corpus?")
      logging.warning(f"{fault} They count as not found.", len(missing), judged, *missing[0])
    if examples:
      self._check_wording(examples[0])
    if not self._ranker:  # Later, a failure would only cost a sample, and the next would try again.
      for example in {self._source(example): example for example in examples}.values():
        self._base(example, self._need(example))

  def resume_inputs(self) -> dict[str, str]:
    """Sums up the corpora that have been read, so that a resume can tell that one changed."""
    inputs = {}
    for source, documents in self._corpora.items():
      digest = hashlib.sha256()
      for document in documents.values():
        digest.update(ascii(tuple(document)).encode())
      inputs[f"the corpus {source}"] = f"{len(documents)} documents, {digest.hexdigest()[:12]}"
    return inputs

  def _check_wording(self, example: Example) -> None:
    config, data = self._config, self._config.data
    is_template = PLACEHOLDER.search(data.prompt_field) and not self._query_field
    if is_template and self._need(example).query == example.prompt:
      raise UserError(
        "The whole template in data.prompt_field would be searched. Name the query's own column in "
        "retrieval.query_field."
      )
    asked = "<answer>" in f"{data.system_prompt}{data.instruction}{example.prompt}"
    if config.reward.answer_format == "tags" and not (asked or config.supervised.steps):
      logging.warning(
        "A response without <answer> tags is malformed, but no prompt asks for them. Set "
        "data.instruction, or start from --config=opqe:paper."
      )

  def _base(self, example: Example, need: Need) -> dict[str, float]:
    """Returns the bare query's measures. It is searched alone, so that a resume rounds alike."""
    if (key := repr((need, example.fields.get("corpus"), _own_id(example)))) not in self._bases:
      _, values = self._result(example, need, self._rank(example, [need.query])[0])
      self._bases[key] = {f"base_{m}": values[m] for m in self._reported}
    return self._bases[key]

  def _scores(self, example: Example, texts: Sequence[str | None]) -> list[Score]:
    need = self._need(example)
    sent = {
      text: f"{need.query} {text}".strip() if self._keep_query else text
      for text in texts
      if text is not None
    }
    queries = list(dict.fromkeys(sent.values()))
    rankings = self._rank(example, queries) if queries else []
    results = {q: self._result(example, need, r) for q, r in zip(queries, rankings, strict=True)}
    base, scores = self._base(example, need), []
    for text in texts:
      if text is None:
        parts = {str(m): 0.0 for m in self._reported} | base
        scores.append(Score(0.0 if self._trained else _MALFORMED, parts, Outcome.MALFORMED))
        continue
      total, values = results[sent[text]]
      parts = {str(m): values[m] for m in self._reported} | base
      outcome = Outcome.CORRECT if values[self._found] else Outcome.WRONG
      scores.append(Score(total, parts | {"repeat_rate": responses.repeat_rate(text)}, outcome))
    return scores

  def _result(
    self, example: Example, need: Need, ranking: Sequence[str]
  ) -> tuple[float, dict[Measure, float]]:
    """Returns a ranking's reward and its measures."""
    documents = self._documents(example) if need.answers else {}
    for rank, name in enumerate(ranking, 1):
      if name in need.gains or (need.answers and need.is_answered_by(documents[name].contents)):
        values = evaluate(ranking, need.gains or {name: 1}, self._measures)
        return values[self._trained] if self._trained else staircase(rank), values
    return 0.0 if self._trained else staircase(None), dict.fromkeys(self._measures, 0.0)

  def _rank(self, example: Example, queries: list[str]) -> list[list[str]]:
    depth = max(measure.depth for measure in self._measures) + self._skip_own_id
    if self._ranker:
      found = _checked(self._ranker(queries, depth), len(queries))
    else:
      found = [[h.document.id for h in hits] for hits in self._retriever(example)(queries, depth)]
    own = _own_id(example) if self._skip_own_id else None
    return [[name for name in dict.fromkeys(ranking) if name != own] for ranking in found]

  def _need(self, example: Example) -> Need:
    need = Need.of(example, self._query_field)
    if need.answers and any(measure.kind != "hit" for measure in self._measures):
      raise UserError(
        f"{example.id} has answers but no `relevant` documents, which nDCG, recall and "
        "completeness need. Set retrieval.measure=staircase and retrieval.report=hit@20."
      )
    return need

  def _source(self, example: Example) -> str:
    if not (source := example.fields.get("corpus") or self._corpus):
      raise UserError(f"{example.id} has no corpus to search. Set retrieval.corpus.")
    return str(source)

  def _documents(self, example: Example) -> dict[str, Document]:
    if (source := self._source(example)) not in self._corpora:
      self._corpora[source] = {document.id: document for document in read_corpus(source)}
    return self._corpora[source]

  def _retriever(self, example: Example) -> Retriever:
    if (source := self._source(example)) not in self._retrievers:
      self._retrievers[source] = self._make(list(self._documents(example).values()))
    return self._retrievers[source]


def _own_id(example: Example) -> str:
  return str(example.fields.get("query_id"))


def _checked(rankings: Any, count: int) -> list[list[str]]:
  found = [x.tolist() if hasattr(x, "tolist") else x for x in rankings]
  if len(found) != count or not all(
    isinstance(ids, list | tuple) and all(type(name) in (str, int) for name in ids) for ids in found
  ):
    raise UserError(f"retrieval.ranker must return a list of ids for each query: {found!r:.80}")
  return [list(map(str, ids)) for ids in found]


def retrieval_figures(groups: Sequence[Group], run: Handle) -> dict[str, float | None]:
  """Returns the means of `retrieval.report`, those of the bare queries, and the repeat rate."""
  parts = [episode.score.parts for group in groups for episode in group]
  names = dict.fromkeys(n for own in parts for n in own if "@" in n or n == "repeat_rate")
  return {name: statistics.fmean(own[name] for own in parts if name in own) for name in names}
