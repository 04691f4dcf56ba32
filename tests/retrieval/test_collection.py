import json

import pytest

from rl_lm.commands.datasets import read_source
from rl_lm.config import load_config
from rl_lm.errors import UserError
from rl_lm.retrieval.collection import read_collection
from rl_lm.retrieval.judgments import gains_of
from tests.retrieval.test_corpus import SMART, TREC, write

HEADER = "query-id\tcorpus-id\tscore\n"
BEIR = {
  "corpus.jsonl": '{"_id": "a b", "text": "x"}',
  "queries.jsonl": "\n".join(json.dumps({"_id": f"q{n}", "text": f"why {n}"}) for n in range(50)),
  "qrels/train.tsv": HEADER + "".join(f"q{n}\ta b\t1\n" for n in range(2, 50)),
  "qrels/dev.tsv": f"{HEADER}q0\ta b\t2\nq0\tc\t0\nq1\tc\t0\n",
}
TOPICS = """<top>
<num> Number: 051
<title> organized
crime
<desc> Description: who
</top>
<top><num>302</num><desc> Description: polio </desc></top>"""


def judged(source):
  return [(row.fields["query"], row.fields["relevant"]) for row in read_collection(source)]


def test_beir_has_its_own_splits(tmp_path):
  folder = write(tmp_path, BEIR)
  [example] = read_source(load_config("grpo"), f"collection:{folder}@validation", "test", None)
  assert example.prompt == "why 0"
  assert example.fields == dict(query="why 0", query_id="q0", relevant={"a b": 2}, corpus=folder)
  assert len(judged(f"collection:{folder}@train")) == 48
  for split in ("", "@test"):
    with pytest.raises(UserError, match="judgments for @train and @validation"):
      judged(f"collection:{folder}{split}")


def test_one_file_of_judgments_is_split_by_query(tmp_path):
  write(tmp_path, BEIR)
  names = ("queries.jsonl", "qrels/train.tsv", "corpus.jsonl")
  source = "collection:" + ",".join(str(tmp_path / name) for name in names)
  parts = [judged(f"{source}@{split}") for split in ("train", "dev", "test")]
  assert all(parts)
  assert sorted(row for part in parts for row in part) == sorted(judged(source))


def test_trec_topics(tmp_path):
  files = {"docs/ft": TREC, "topics.301-302": TOPICS, "qrels.txt": "51 0 FT-1 1\n302 0 FT-1 2\n"}
  assert judged(f"collection:{write(tmp_path, files)}") == [
    ("organized crime", {"FT-1": 1}),
    ("polio", {"FT-1": 2}),
  ]


def test_cranfield_counts_queries_by_place_and_grades_downwards(tmp_path):
  queries, qrels = ".I 001\n.W\nlift\n.I 004\n.W\ndrag\n", "1 1 1 \n1 2 -1\n2 2 4\n"
  folder = write(tmp_path, {"cran.all.1400": SMART, "cran.qry": queries, "cranqrel": qrels})
  assert judged(f"collection:{folder}") == [("lift", {"1": 4}), ("drag", {"2": 1})]


@pytest.mark.parametrize(
  ("files", "message"),
  [
    ({"queries.tsv": "1\tx"}, "has no judgments"),
    ({"queries.tsv": "1\tx", "qrels": "1 0 d high"}, "qrels:1: expected"),
    ({"queries.tsv": "1\tx", "qrels": "1 d 1\n1 d 2"}, "qrels:2: .* another grade"),
    ({"queries.tsv": "01\tx", "qrels": "1 d 1"}, r"such as \['01'\], and the judgments \['1'\]"),
    ({"queries.tsv": "1\tx\n1\ty", "qrels": "1 d 1"}, "also that of"),
    ({"queries.txt": "x", "qrels": "1 d 1"}, "cannot tell its format"),
    ({"queries.csv": "query\nx", "qrels": "1 d 1"}, "has no id"),
  ],
)
def test_bad_collections_are_refused(tmp_path, files, message):
  with pytest.raises(UserError, match=message):
    judged(f"collection:{write(tmp_path, files | {'docs': TREC})}")


def test_the_forms_of_a_column_of_judgments():
  for cell in (["a", 7], "a, 7", '["a", 7]', {"a": 1, "7": 1.0, "b": 0, "c": None, "d": -1}):
    assert gains_of(cell) == {"a": 1, "7": 1}
  assert (gains_of(7), gains_of(None), gains_of('{"a": 3}')) == ({"7": 1}, {}, {"a": 3})
  for cell in ("[a", {"a": 0.5}, [["a"]]):
    with pytest.raises(UserError, match="relevant"):
      gains_of(cell)
