import csv
import gzip
import pathlib
import re
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_lm.data import rows, streams
from rl_lm.data.columns import Wanted
from rl_lm.data.files import find_files, read_file
from rl_lm.errors import UserError

ROWS = [{"q": "é, \u2028two\nlines", "a": "025"}, {"q": 'say "hi"', "a": "1,000"}]
FIRST, SECOND = '{"q": "é, \u2028two\\nlines", "a": "025"}', r'{"q": "say \"hi\"", "a": "1,000"}'
LAYOUTS = [
  ("d.jsonl", f"\n{FIRST}\n \n{SECOND}\n\n", [2, 4]),
  ("d.json", f"{FIRST}\n{SECOND}", [1, 2]),
  ("d.json", f"[\n  {FIRST},\n\n  {SECOND}\n]\n".replace(' "a"', '\n"a"'), [2, 5]),
  ("d.json", f"\n[{FIRST}, {SECOND}]", [2, f"2:{len(FIRST) + 4}"]),
  ("d.CSV", 'q,a\n\n"é, \u2028two\nlines",025\n,\n"say ""hi""","1,000"\n', [3, 6]),
  ("d.jsonl", f"{FIRST},\n\ufeff{SECOND},\n", [1, 2]),
  ("d.csv", 'q;a\n"é, \u2028two\nlines";025\n;\n"say ""hi""";1,000\n', [2, 5]),
  ("d.csv", 'q , a\n"é, \u2028two\nlines", 025\nq,a\nsay "hi", "1,000"\n', [2, 5]),
  ("d.tsv", 'q\ta\n"é, \u2028two\nlines"\t025\nsay "hi"\t1,000', [2, 4]),
]
ENCODINGS = {
  "plain": str.encode,
  "bom": lambda text: text.encode("utf-8-sig"),
  "utf16": lambda text: text.encode("utf-16"),
  "utf16 with no mark": lambda text: text.encode("utf-16-be"),
  "cr": lambda text: text.replace("\n", "\r").encode(),
  "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
  "crlf": lambda text: text.replace("\n", "\r\n").encode(),
  "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


def read(name, data, **wanted):
  pathlib.Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
  return list(read_file(name, Wanted(**wanted).recognise))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("name", "text", "places"), LAYOUTS)
def test_rows_and_their_lines(name, text, places, encoding, monkeypatch):
  for chunk in (2**20, 13):  # Rows, characters and CRLF may all straddle two pieces.
    monkeypatch.setattr(streams, "_CHUNK_BYTES", chunk)
    found = read(name + ".gz" * (encoding == "gzip"), ENCODINGS[encoding](text))
    assert [row.fields for row in found] == ROWS
    assert [row.place for row in found] == places


def test_windows_1252_is_read_with_a_warning(caplog):
  [row] = read("d.csv", "q\n“Zoë” paid €5\n".encode("cp1252"))
  assert row.fields == {"q": "“Zoë” paid €5"}
  assert caplog.text.count("read as Windows-1252") == 1


@pytest.mark.parametrize(
  "title",
  ["Quiz 3\n\n", "Question\n", "sep=;\n", "Details;;Values\n", "# a, b, c, d\n", "```csv\n"],
)
def test_the_header_is_found_below_a_title(title, caplog):
  [row] = read("d.csv", f"{title}id;Question ;ANSWER\n1;a, b;2\n```")
  assert row.fields == {"id": "1", "Question": "a, b", "ANSWER": "2"}
  assert row.place == title.count("\n") + 2
  assert title.strip("\n;") in caplog.text


@pytest.mark.parametrize(
  "text",
  [
    '{"version": 1, "authors": [{"name": "x"}], "data": [{"q": "x", "a": 1}, {"q": "y", "a": 2}]}',
    '{"807": {"q": "x", "a": 1}, "12": {"q": "y", "a": 2}}',
    '{"q": ["x", "y"], "a": [1, 2]}',
    '{"q": {"0": "x", "1": "y"}, "a": {"1": 2, "0": 1}}',
  ],
)
def test_one_object_may_hold_all_the_rows(text):
  found = read("d.json", text, prompt="q")
  assert [row.fields for row in found] == [{"q": "x", "a": 1}, {"q": "y", "a": 2}]


def nested(depth):
  return "x" if depth == 0 else {"q": nested(depth - 1)}


def test_the_limit_on_nesting():
  for depth in (rows.MAX_DEPTH, rows.MAX_DEPTH + 1):
    pathlib.Path(f"{depth}.jsonl").write_text(2 * ('{"q":' * depth + '"x"' + "}" * depth + "\n"))
    table = pa.Table.from_pylist([nested(depth)])
    pq.write_table(table, f"{depth}.parquet", store_schema=False)
  for extension in ("jsonl", "parquet"):
    assert next(read_file(f"{rows.MAX_DEPTH}.{extension}")).fields == nested(rows.MAX_DEPTH)
    with pytest.raises(UserError, match=":1: this row is nested over 64 levels deep"):
      next(read_file(f"{rows.MAX_DEPTH + 1}.{extension}"))


@pytest.mark.parametrize(
  ("name", "start", "filler"),
  [
    ("d.jsonl", '{}\n{"q": "', "x"),
    ("d.json", '[{},\n{"q": [', '"xxxxxxx",'),
    ("d.csv", "q\n", "x"),
    ("d.csv", 'q\n"', "xxxxxxxxxxxxxxxxxxx\n"),
    ("d.tsv", "q\n", "x\t"),
  ],
)
def test_an_endless_row_is_refused_without_being_read(name, start, filler, monkeypatch):
  monkeypatch.setattr(rows, "MAX_ROW_SIZE", 2**16)
  monkeypatch.setattr(streams, "_CHUNK_BYTES", 2**12)
  megabyte = gzip.compress(filler.encode() * (2**20 // len(filler)))
  bomb = gzip.compress(start.encode()) + megabyte * 64
  tracemalloc.start()
  try:
    with pytest.raises(UserError, match=f"{name}:2: this row is over the limit"):
      read(name, bomb)
    assert tracemalloc.get_traced_memory()[1] < 2**21
  finally:
    tracemalloc.stop()


@pytest.mark.parametrize("short_rows", [0, 300])
def test_the_limit_on_a_parquet_row(short_rows, monkeypatch):
  monkeypatch.setattr(rows, "MAX_ROW_SIZE", 2**16)
  pq.write_table(pa.table({"q": ["x"] * short_rows + ["x" * 2**17]}), "d.parquet")
  with pytest.raises(UserError, match=f"d.parquet:{short_rows + 1}: this row is over the limit"):
    list(read_file("d.parquet"))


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
    ("d.jsonl", '{}\n"text"\n', 'd.jsonl:2: expected an object, but found \'"text"'),
    ("d.jsonl", '{"q":' * 20_000, "d.jsonl:1: this row is nested over 64 levels"),
    ("d.json", '[{},\n{"q":\n oops}]', "d.json:2: the row that starts here is not valid JSON"),
    ("d.json", '[{},\n{"q":\n oops}]', "Expecting value at 'oops}]', line 3"),
    ("d.json", "[{},\n{}\n{}]", "d.json:2: a comma is missing"),
    ("d.json", "[{},\n{},\n", "d.json:2: the file ends before its array does"),
    ("d.json", "[{}]\n[{}]", "d.json:2: there is more text after the array"),
    ("d.csv", 'q,a\n"x\ny",1\nz,1,000\n', "d.csv:4: the header has 2 cells, but this row has 3"),
    ("d.tsv", "q\ta\nx\n", "d.tsv:2: the header has 2 cells, but this row has 1"),
    ("d.csv", 'q,a\nx,1\n"y,2\nz,3\n', "d.csv:3: the row that starts here is badly quoted"),
    ("d.csv", "\nq,q\nx,y\n", "d.csv:2: 2 columns are named 'q'"),
    ("d.csv", b"\xef\xbb\xbfq\nx\n\xe9\n", "d.csv:3: this is not UTF-8 text"),
    ("d.csv", "q\né\n".encode() + b"\xe9\n", "d.csv:3: this is not UTF-8 text"),
    ("d.csv", b"q\n\xe9\n" + "é".encode(), "d.csv:2: this is not UTF-8 text"),
    ("d.csv", "q\nЖизнь?".encode("cp1251"), "d.csv:2: this is not UTF-8 text"),
    ("d.csv", "q\nいくつですか".encode("shift-jis"), "d.csv:2: this is not UTF-8 text"),
    ("d.csv", "q,a\nx,1\nTotal,1\n", "d.csv:3: the last row holds totals"),
    ("d.csv", b"PK\x03\x04", "d.csv: this is a zip archive or a workbook"),
    ("d.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ("d.json", '{"train": [{"prompt": 1}], "test": [{"prompt": 2}]}', "'train' and 'test' hold"),
    (
      "d.json",
      '{"q": [' + "[]," * 500_000,
      "d.json:1: this row is over the limit of 500,000 lists",
    ),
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
    find_files("no/train.jsonl")
  read("train.jsonl", "{}")
  with pytest.raises(UserError, match=r"no such file\. Did you mean 'train\.jsonl'"):
    find_files("train.json")
  with pytest.raises(UserError, match="is a folder"):
    find_files(".")


def test_globs_and_several_files():
  names = ["a/train.csv", "b/train.csv", "b/c/test.csv", "x, [1].csv"]
  for name in names:
    pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(name).touch()
  assert list(find_files("b/train.csv, */train.csv")) == ["b/train.csv", "a/train.csv"]
  paths = {label: file.path for label, file in find_files("b/**/*.csv").items()}
  assert paths == {"c/test.csv": "b/c/test.csv", "train.csv": "b/train.csv"}
  assert list(find_files(names[3])) == [names[3]]
  with pytest.raises(UserError, match=r"\*\.json: no such file"):
    find_files("a/train.csv,*.json")


def test_an_unreadable_file(monkeypatch):
  def deny(path, mode):
    raise PermissionError(13, "Permission denied")

  read("d.csv", "q")
  monkeypatch.setattr(pathlib.Path, "open", deny)  # File modes don't stop root.
  with pytest.raises(UserError, match=r"d\.csv: cannot be read \(Permission denied\)"):
    list(read_file("d.csv"))
