import gzip
import re

import pytest

from rl_lm.data import read_examples
from rl_lm.data.files import read_file
from rl_lm.errors import UserError

HEADER = """% A comment, with Bob's quote.
@RELATION 'a table'

@Attribute 'the size' REAL % in metres
@attribute kind{ plain, 'a, b',"c d"}
@attribute note string
@attribute day date "yyyy-MM-dd HH"
@DATA
"""


def read(tmp_path, text, name="d.arff", **options):
  (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
  return list(read_file(str(tmp_path / name), **options))


@pytest.mark.parametrize(
  ("line", "cells"),
  [
    ("025,plain,x,2020", ["025", "plain", "x", "2020"]),
    (
      r"""1.50 , 'a, b', 'it\'s 5%\n{é}', "a \"b\"" % so""",
      ["1.50", "a, b", "it's 5%\n{é}", 'a "b"'],
    ),
    ("1\t'c d'\t'\\u00e9\\\\n\\d'\to'clock", ["1", "c d", "é\\n\\d", "o'clock"]),
    ("?,?,'?',''", [None, None, "?", ""]),
    ("{}", ["0", "plain", None, None]),
    ("{1 'a, b', 2 '}', 0 ?}", [None, "a, b", "}", None]),
    ("{0 7}", ["7", "plain", None, None]),
    ("{0 7}, {0.5}", ["7", "plain", None, None]),
    ("1,plain,x,y,{2}", ["1", "plain", "x", "y"]),
  ],
)
def test_a_row_is_read_as_it_was_typed(tmp_path, line, cells):
  (row,) = read(tmp_path, f"{HEADER}%\n\n{line}\r\n")
  assert (row.place, row.fields) == (
    11,
    dict(zip(["the size", "kind", "note", "day"], cells, strict=True)),
  )


@pytest.mark.parametrize(
  ("text", "message"),
  [
    (HEADER + "1,plain,x", ":9: the header has 4 attributes, but this row has 3"),
    (HEADER + "1,plain,,y", "this row has 3"),
    (HEADER + "1,plain,two words,y", "this row has 5"),
    (HEADER + "1,plan,x,y", "'kind' is 'plan', which its @attribute does not list. Did you mean"),
    (HEADER + "one,plain,x,y", "'the size' is numeric, but here it is 'one'"),
    (HEADER + "1,plain,'x,y", "a quote is not closed"),
    *((HEADER + row, "from 0 to 3") for row in ("{4 x}", "{0 1, 0 2}", "{0 1, 2}", "{0 1", "{")),
    ("a,b\n1,2", ":1: an ARFF header has lines such as"),
    ("@attribute a real\n@attribute a real", ":2: two attributes are named 'a'"),
    ("@attribute bag relational", "cannot read the type of 'bag'"),
    ("@attribute a real", "has no @data line"),
  ],
)
def test_a_fault_is_named(tmp_path, text, message):
  with pytest.raises(UserError, match=re.escape(message)):
    read(tmp_path, text)


def test_any_config_can_take_prompts_from_it(tmp_path):
  text = "@relation r\n@attribute question string\n@attribute answer numeric\n@data\n'5*5?',025"
  (tmp_path / "d.arff.gz").write_bytes(gzip.compress(text.encode()))
  (example,) = read_examples(tmp_path / "d.arff.gz")
  assert (example.id, example.prompt, example.answer) == ("d.arff.gz:5", "5*5?", "025")


@pytest.mark.parametrize(
  ("name", "text", "places"),
  [
    ("d.data", "1, x y, ?\n\n2, z, 3\n", [1, 3]),
    ("d.test", "|1x3 Cross validator\n1, x y, ?\n2, z, 3", [2, 3]),
    ("d.data", '  1   "x y" ? \n 2 z  3\n', [1, 2]),
    ("d.csv", "a;b;c\n1;x y;?\n2;z;3", [2, 3]),
    ("d.tsv", "1\tx y\t?\n2\tz\t3", [1, 2]),
  ],
)
def test_given_names_stand_in_for_a_header(tmp_path, name, text, places):
  rows = read(tmp_path, text, name, columns=["a", "b", "c"])
  assert [row.fields for row in rows] == [dict(a="1", b="x y", c="?"), dict(a="2", b="z", c="3")]
  assert [row.place for row in rows] == places


def test_names_must_be_given_and_fit(tmp_path):
  with pytest.raises(UserError, match=r"has no header\. Name its columns in data\.columns"):
    read(tmp_path, "1,2,3", "d.data")
  with pytest.raises(UserError, match=r":1: data\.columns has 2 cells, but this row has 3"):
    read(tmp_path, "1,2,3", "d.data", columns=["a", "b"])
  assert read(tmp_path, "|2|3", "d.data", columns="abc")[0].fields == dict(a="", b="2", c="3")
