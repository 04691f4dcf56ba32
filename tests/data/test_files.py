import csv
import gzip
import pathlib
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_lm.data.files import read_file
from rl_lm.errors import UserError

ROWS = [{"q": "é, \u2028two\nlines", "a": "025"}, {"q": 'say "hi"', "a": "1,000"}]
FIRST, SECOND = '{"q": "é, \u2028two\\nlines", "a": "025"}', r'{"q": "say \"hi\"", "a": "1,000"}'
LAYOUTS = [
  ("d.jsonl", f"\n{FIRST}\n \n{SECOND}\n\n", [2, 4]),
  ("d.json", f"{FIRST}\n{SECOND}", [1, 2]),
  ("d.json", f"[\n  {FIRST},\n\n  {SECOND}\n]\n".replace(' "a"', '\n"a"'), [2, 5]),
  ("d.json", f"\n[{FIRST}, {SECOND}]", [2, f"2:{len(FIRST) + 4}"]),
  ("d.CSV", 'q,a\n\n"é, \u2028two\nlines",025\n,\n"say ""hi""","1,000"\n', [3, 6]),
  ("d.tsv", 'q\ta\n"é, \u2028two\nlines"\t025\nsay "hi"\t1,000', [2, 4]),
]
ENCODINGS = {
  "plain": str.encode,
  "bom": lambda text: text.encode("utf-8-sig"),
  "utf16": lambda text: text.encode("utf-16"),
  "crlf": lambda text: text.replace("\n", "\r\n").encode(),
  "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


def read(name, data):
  pathlib.Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
  return read_file(name)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("name", "text", "places"), LAYOUTS)
def test_rows_and_their_lines(name, text, places, encoding):
  rows = read(name + ".gz" * (encoding == "gzip"), ENCODINGS[encoding](text))
  assert [row.fields for row in rows] == ROWS
  assert [row.place for row in rows] == places


def test_parquet_rows_are_numbered_from_one():
  pq.write_table(pa.Table.from_pylist(ROWS), "d.parquet", row_group_size=1)
  assert [(row.place, row.fields) for row in read_file("d.parquet")] == list(enumerate(ROWS, 1))


def test_a_big_cell_is_read_and_the_global_limit_is_left_alone():
  limit = csv.field_size_limit()
  assert read("d.csv", f"q\n{'x' * 2 * limit}\n")[0].fields == {"q": "x" * 2 * limit}
  assert csv.field_size_limit() == limit


def test_tsv_without_quoting():
  assert read("d.tsv", 'q\ta\n"Hi" means?\thello\n')[0].fields["q"] == '"Hi" means?'


@pytest.mark.parametrize(
  ("name", "data", "message"),
  [
    ("d.txt", "hi", "d.txt: cannot tell the format from the name. End it in one of .jsonl"),
    ("d.jsonl", '{}\n\n{"q": 1\n{}\n', "d.jsonl:3: the row that starts here is not valid JSON"),
    ("d.jsonl", '{}\n"text"\n', 'd.jsonl:2: expected an object, but found "text"'),
    ("d.jsonl", '{"q":' * 20_000, "d.jsonl:1: the row that starts here is not valid JSON"),
    ("d.json", '[{},\n{"q":\n oops}]', "d.json:2: the row that starts here is not valid JSON"),
    ("d.json", '[{},\n{"q":\n oops}]', "line 3 column 2"),
    ("d.json", "[{},\n{}\n{}]", "d.json:2: a comma is missing"),
    ("d.json", "[{},\n{},\n", "d.json:2: the file ends before its array does"),
    ("d.json", "[{}]\n[{}]", "d.json:2: there is more text after the array"),
    ("d.csv", 'q,a\n"x\ny",1\nz,1,000\n', "d.csv:4: the header has 2 cells, but this row has 3"),
    ("d.tsv", "q\ta\nx\n", "d.tsv:2: the header has 2 cells, but this row has 1"),
    ("d.csv", 'q,a\nx,1\n"y,2\nz,3\n', "d.csv:3: the row that starts here is badly quoted"),
    ("d.csv", "\nq,q\nx,y\n", "d.csv:2: 2 columns are named 'q'"),
    ("d.csv", b"\xef\xbb\xbfq\nx\n\xe9\n", "d.csv:3: this is not UTF-8 text"),
    ("d.csv.gz", gzip.compress(b"q\nx\n")[:-5], "d.csv.gz: the gzip data is damaged"),
    ("d.parquet", "PAR1 cut short", "d.parquet: this is not a whole Parquet file"),
  ],
  ids=lambda value: ascii(value[-30:]) if isinstance(value, str) else "bytes",
)
def test_faults_are_placed_and_explained(name, data, message):
  with pytest.raises(UserError, match=re.escape(message)):
    read(name, data)


def test_paths_that_are_not_files():
  with pytest.raises(UserError, match=r"no/train\.jsonl: no such file\. Check the path"):
    read_file("no/train.jsonl")
  read("train.jsonl", "{}")
  with pytest.raises(UserError, match=r"no such file\. Did you mean 'train\.jsonl'"):
    read_file("train.json")
  with pytest.raises(UserError, match="is a folder"):
    read_file(".")


def test_an_unreadable_file(monkeypatch):
  def deny(path):
    raise PermissionError(13, "Permission denied")

  monkeypatch.setattr(pathlib.Path, "read_bytes", deny)  # File modes don't stop root.
  with pytest.raises(UserError, match=r"d\.csv: cannot be read \(Permission denied\)"):
    read("d.csv", "q")
