import gzip

import pytest

from rl_lm.errors import UserError
from rl_lm.retrieval import Document, read_corpus

SMART = ".I 1\n.T\nwings .\n.A\nsmith\n.W\nwings .\nthey\n.A\nlift\n.X\n3 5\n.I 2\n.T\n.W\n"
TREC = """<DOC>
<DOCNO> FT-1 </DOCNO><DOCID>7</DOCID>
<HEADLINE>R&amp;D</HEADLINE><TEXT><P>If a < b,
stop.</P></TEXT>
</DOC>
"""


def write(folder, files):
  for name, text in files.items():
    (folder / name).parent.mkdir(exist_ok=True)
    data = text.encode()
    (folder / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
  return str(folder)


@pytest.mark.parametrize(
  ("files", "documents"),
  [
    (
      {"corpus.jsonl.gz": '{"_id": 7, "title": "T", "text": "x"}', "queries.jsonl": "{}"},
      [("7", "x", "T")],
    ),
    ({"cran.all.1400": SMART, "cran.qry": ""}, [("1", "wings . they lift", "wings ."), ("2", "")]),
    ({"docs/ft": TREC, "topics": ""}, [("FT-1", "R&D If a < b, stop.")]),
    ({"collection.tsv": '5\t"a\n6\tb\n'}, [("5", '"a'), ("6", "b")]),
    ({"corpus.0.csv": "pid,text\n0,x", "corpus.1.csv": "pid,text\n1,y"}, [("0", "x"), ("1", "y")]),
    ({"docs.xml": '<?xml version="1.0"?>\n<all><doc id="a">x</doc></all>'}, [("a", "x")]),
    ({"a.tsv": "id\tbody\nx\ty\n"}, [("x", "y")]),
    ({"a.csv": "text\nx\n", "b.csv": "text\ny\n"}, [("a.csv:1", "x"), ("b.csv:1", "y")]),
    ({"a.txt": "x\ny\n", "sub/b.md": "z", ".hidden": "h"}, [("a.txt", "x\ny"), ("sub/b.md", "z")]),
    ({"lines.txt": "x\n\ny\n"}, [("1", "x"), ("3", "y")]),
  ],
)
def test_layouts(tmp_path, files, documents):
  assert read_corpus(write(tmp_path, files)) == [Document(*parts) for parts in documents]


def test_a_title_is_searched_once():
  assert Document("1", "lift", "wings").contents == "wings lift"
  assert Document("1", "wings lift", "wings").contents == "wings lift"
  assert Document("1", "wingspan", "wings").contents == "wings wingspan"


@pytest.mark.parametrize(
  ("files", "message"),
  [
    ({"a.jsonl": '{"id": 1, "text": "x"}\n{"id": 1, "text": "y"}'}, r"jsonl:2: the id '1' .*:1"),
    ({"a.jsonl": '{"words": "x"}'}, "no column holds the text"),
    ({"a.jsonl": '{"id": 1, "text": ["x"]}'}, "must be text"),
    ({"a": TREC + "<DOC>cut"}, "cut short"),
    ({"a": "<DOC>" + TREC}, "not closed"),
    ({"a": "<DOC>x</DOC>"}, "no <DOCNO>"),
    ({"a.tsv": "1\tx\n2 y"}, "a.tsv:2: expected an id"),
    ({"a.csv": "paper_id,text\n0,x"}, "a column 'paper_id', but no id"),
    ({"a.csv": "PMID,Text\n0,x"}, "a column 'PMID', but no id"),
    ({"a.txt": "x", "b.pdf": "%PDF-1.7"}, "b.pdf is not text"),
    ({"a.xml": "<all>\n<page>x</page>\n</all>"}, "is markup"),
    ({}, "no document"),
  ],
)
def test_bad_files_are_refused(tmp_path, files, message):
  with pytest.raises(UserError, match=message):
    read_corpus(write(tmp_path, files))


def test_columns_may_be_in_any_case(tmp_path):
  (document,) = read_corpus(write(tmp_path, {"a.tsv": "DOCNO\tText\nd7\tx"}))
  assert (document.id, document.text) == ("d7", "x")


def test_files_beside_docs_are_named_as_unread(tmp_path, caplog):
  assert len(read_corpus(write(tmp_path, {"docs.md": "x", "qrels": "", "z.md": "y"}))) == 1
  assert "and not z.md" in caplog.text
