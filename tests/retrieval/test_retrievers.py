import sys

import numpy as np
import pytest

from rl_lm.errors import UserError
from rl_lm.retrieval import BM25, Dense, Document, make_retriever
from tests.helpers import needs_extra

TEXTS = ("car engine repair", "automobile motor oil change", "apple pie recipe")
CORPUS = [Document(f"d{i}", text) for i, text in enumerate(TEXTS)]
EMBEDDED = []


@pytest.fixture(autouse=True)
def extra():
  needs_extra("bm25s")


def found(hits):
  return [(hit.document.id, round(hit.score, 4)) for hit in hits]


def letters(texts):
  EMBEDDED.extend(texts)
  return [[text.count("x"), text.count("y")] for text in texts]


def test_bm25_gives_the_worked_scores():
  queries = ["car service", "car service automobile oil", "car service car car automobile oil"]
  assert list(map(found, BM25(CORPUS)([*queries, "", "the", "zebra"], 10))) == [
    [("d0", 0.9998)],
    [("d1", 1.89), ("d0", 0.9998)],
    [("d0", 2.9993), ("d1", 1.89)],
    *([], [], []),
  ]


def test_bm25_stems_unless_it_has_no_language():
  assert found(BM25(CORPUS)(["The CARS"], 1)[0]) == [("d0", 0.9998)]
  assert BM25(CORPUS, language="")(["The CARS"], 1) == [[]]


def test_ties_go_to_the_earlier_document():
  corpus = [Document(str(i), "wing wing" if i == 30 else "wing tip") for i in range(40)]
  [hits] = BM25([*corpus, Document("empty", "")])(["wing"], 4)
  assert [hit.document.id for hit in hits] == ["30", "0", "1", "2"]


def test_dense_search_by_cosine_or_dot_with_prefixes():
  corpus = [Document("long", "xxxyyyy"), Document("short", "x")]
  assert list(map(found, Dense(corpus, letters)(["x", " "], 5))) == [
    [("short", 1), ("long", 0.6)],
    [],
  ]
  dot = Dense(corpus, letters, similarity="dot", query_prefix="y", document_prefix="x")
  assert found(dot(["x"], 1)[0]) == [("long", 8)]


def test_vectors_are_kept_for_the_same_texts_only(tmp_path):
  def embedded(text):
    EMBEDDED.clear()
    search = make_retriever([Document("a", text)], f"{__name__}:letters", cache=str(tmp_path))
    np.testing.assert_allclose(search(["x"], 1)[0][0].score, 0.5**0.5, 1e-6)
    return EMBEDDED[1:]

  assert [embedded("xy"), embedded("xy"), embedded("yx")] == [["xy"], [], ["yx"]]
  for path in tmp_path.iterdir():
    path.write_bytes(path.read_bytes()[:-3])
  assert embedded("xy") == ["xy"]


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"language": "englsh"}, "Did you mean 'english'"),
    ({"b": 2}, "b from 0 to 1"),
    ({"name": "policy"}, "must be frozen"),
    ({"name": "a:b", "similarity": "l2"}, "'l2' is unknown"),
  ],
)
def test_bad_options_are_refused(options, message):
  with pytest.raises(UserError, match=message):
    make_retriever(CORPUS, **options)


def test_a_missing_library_names_the_extra(monkeypatch):
  monkeypatch.setitem(sys.modules, "bm25s", None)
  with pytest.raises(UserError, match=r"rl_lm\[retrieval\]"):
    BM25(CORPUS)
