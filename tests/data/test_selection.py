import json
import random

import pytest

from rl_lm.data import read_examples
from rl_lm.data.row_functions import bare_prompt, multiple_choice
from rl_lm.data.splits import SPLITS
from rl_lm.errors import UserError

ROWS = [
  {"prompt": "a", "target": "1", "Level": "Level 5", "type": "Counting and Probability"},
  {"prompt": "b", "target": "20", "Level": 4, "type": "Geometry", "more": {"hard": True}},
  {"prompt": "c", "target": r"\sqrt{2}", "Level": "Level ?", "type": "Algebra"},
  {"prompt": "d", "target": -0.5, "Level": "10", "type": None},
]
NUMBERED = [{"prompt": f"q{n}", "answer": n} for n in range(1000)]


@pytest.fixture
def read(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)

  def write_and_read(rows, source="d.jsonl", **options):
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return list(read_examples(source, **options))

  return write_and_read


def answers(examples):
  return {example.answer for example in examples}


@pytest.mark.parametrize(
  ("row_filter", "kept"),
  [
    ("level>=5", "ad"),
    ("level < 5", "b"),
    ("level=4|5", "ab"),
    ("level=Level 5", "a"),
    ("level!=4.0", "acd"),
    ("type=='geometry'", "b"),
    ("type=Counting and Probability and level>4", "a"),
    ("level>4 and type=Counting and Probability", "a"),
    ("more.hard=true", "b"),
    ("answer<=2", "ad"),
    ("answer<-.1", "d"),
    ("answer>=2e1", "b"),
  ],
)
def test_a_filter_keeps_the_rows_that_meet_it(read, row_filter, kept, caplog):
  assert "".join(example.prompt for example in read(ROWS, row_filter=row_filter)) == kept
  assert "data.filter" not in caplog.text


@pytest.mark.parametrize(
  ("row_filter", "stray"),
  [("type!=Geometri", "geometri"), ("level!=4 or 5", "4 or 5"), ("level=10|4,5", "4,5")],
)
def test_a_listed_value_that_no_row_has_is_warned_of(read, row_filter, stray, caplog):
  read(ROWS, row_filter=row_filter)
  assert caplog.text.count("which no row has") == 1 and f"lists {stray!r}" in caplog.text


@pytest.mark.parametrize(
  ("row_filter", "named"),
  [
    ("level", "cannot read 'level'"),
    ("level=>4", "cannot read"),
    ("4<=level<=5", "cannot read"),
    ("level>=4 or level<2", "cannot read"),
    ("level=4 or 5", "none of its 4 rows"),
    ("level>hard", "needs a number"),
    ("typ=Algebra", "Did you mean 'type'"),
    ("level>10", "none of its 4 rows .* such as 'Level 5', 4, "),
  ],
)
def test_a_bad_filter_is_refused(read, row_filter, named):
  with pytest.raises(UserError, match=named):
    read(ROWS, row_filter=row_filter)


def test_rows_that_are_filtered_out_may_be_faulty(read):
  rows = [{"prompt": "a", "answer": 1, "ok": 1}, *[{"prompt": "", "ok": 0}] * 9]
  assert [example.id for example in read(rows, row_filter="ok=1")] == ["d.jsonl:1"]


def test_splits_share_out_a_file_whatever_its_order_or_template(read):
  parts = [answers(read(NUMBERED, f"d.jsonl@{split}")) for split in SPLITS]
  assert [len(part) for part in parts] == pytest.approx([700, 100, 200], abs=35)
  assert sum(map(len, parts)) == len(set.union(*parts)) == 1000
  shuffled = [dict(reversed(row.items())) for row in random.Random(0).sample(NUMBERED, 1000)]
  reworded = read(
    shuffled, "*.jsonl@test", prompt_field="Q: {prompt}", row_function=lambda row: {**row, "x": 1}
  )
  assert answers(reworded) == parts[2]
  assert answers(read(NUMBERED, "d.jsonl@train, d.jsonl@validation")) == parts[0] | parts[1]


def test_a_split_keeps_line_numbers_and_a_name_may_hold_an_at_sign(read, tmp_path):
  assert all(e.id == f"d.jsonl:{int(e.answer) + 1}" for e in read(NUMBERED, "d.jsonl@test"))
  (tmp_path / "d.jsonl").rename("a,b@test.jsonl")
  assert len(read_examples("a,b@test.jsonl")) == 1000 > len(read_examples("a,b@test.jsonl@test"))


def test_an_unknown_or_empty_split_is_refused(read):
  with pytest.raises(UserError, match="Did you mean 'test'"):
    read(NUMBERED, "d.jsonl@tests")
  with pytest.raises(UserError, match="none of its 1 rows falls in"):
    [read(NUMBERED[:1], f"d.jsonl@{split}") for split in SPLITS]


def test_a_row_function_makes_columns_for_the_filter_and_drops_rows(read, caplog):
  def function(row):
    return (
      {"question": row["q"], "answer": row["n"] / 2, "size": len(row["q"])} if row["n"] else None
    )

  rows = [{"q": "x", "n": 1}, {"q": "xx", "n": 0}, {"q": "xxx", "n": 3}]
  (example,) = read(rows, row_function=function, row_filter="size>1")
  assert (example.id, example.prompt, example.answer) == ("d.jsonl:3", "xxx", "1.5")
  assert "dropped 1 of 3 rows, starting with d.jsonl:2" in caplog.text


@pytest.mark.parametrize(
  ("function", "named"),
  [
    (lambda row: row["more"] and row, "d.jsonl:1: data.row_function failed: KeyError"),
    (lambda row: True, "returned True"),
    (lambda row: None, "None for all 4 rows"),
    (multiple_choice, "d.jsonl:1: .* `options` or `choices`"),
  ],
)
def test_a_faulty_row_function_is_refused(read, function, named):
  with pytest.raises(UserError, match=named):
    read(ROWS, row_function=function)


BLOOD = {"A": "O", "B": "A", "C": "AB"}


@pytest.mark.parametrize(
  ("row", "letter"),
  [
    ({"options": BLOOD, "answer_idx": "C", "answer": "AB "}, "C"),
    ({"options": BLOOD, "answer_idx": "B", "answer": "A"}, "B"),
    ({"options": BLOOD, "answer_idx": "A", "answer": "Type O"}, "A"),
    ({"options": BLOOD | {"D": None}, "answer": "ab"}, "C"),
    ({"choices": ["O", "A", "AB"], "answer": 0}, "A"),
    ({"choices": {"label": ["1", "2", "3"], "text": ["O", "A", "AB"]}, "answerKey": "2"}, "B"),
    ({"options": BLOOD, "answer_idx": "C", "answer": "O"}, None),
    ({"options": {"1": "O", "2": "A", "3": "AB"}, "answer": 2}, "B"),
    ({"options": ["O", None, "A", "AB", ""], "answer": 2.0}, "B"),
    ({"options": BLOOD, "answerKey": "A"}, "A"),
    ({"options": BLOOD, "answer": "A"}, None),
    ({"options": BLOOD, "answer": -1}, None),
    ({"options": BLOOD, "answer": None}, None),
  ],
)
def test_multiple_choice_layouts(row, letter):
  assert multiple_choice(row) == (letter and {**row, "options": BLOOD, "answer": letter})


@pytest.mark.parametrize(
  ("options", "key", "letter"),
  [
    (["True", "False"], True, "A"),
    (["2", "0", "1"], 1, "B"),
    ([2, 0, 1], 1, None),
    ([12, 3, 18], 3, "B"),
    (["12", "15", "18"], 18, "C"),
    (["Flu", "Flu", "Gout"], "Flu", None),
  ],
)
def test_a_key_that_reads_as_an_option(options, key, letter):
  assert (multiple_choice({"options": options, "answer": key}) or {}).get("answer") == letter


def test_keys_that_count_from_1_are_refused(read):
  rows = [{"question": "Which?", "options": BLOOD, "answer": key} for key in (1, 2, 3)]
  with pytest.raises(UserError, match=r"d.jsonl:3: .* counts from 1"):
    read(rows, row_function=multiple_choice)


def test_only_a_lone_question_loses_its_system_message():
  system, user = {"role": "system", "content": "Box it."}, {"role": "user", "content": "1+1?"}
  assert bare_prompt({"prompt": [system, user], "level": 4}) == {"prompt": "1+1?", "level": 4}
  for row in ({"prompt": [system, user, user]}, {"problem": "1+1?"}):
    assert bare_prompt(row) == row
