import itertools
import pathlib
import re
import types

import pytest

import rl_lm
from rl_lm.commands import datasets
from rl_lm.config import changed
from rl_lm.data.tabular import reordered, table_row
from rl_lm.errors import UserError
from rl_lm.rollout.fitting import fitting
from rl_lm.rollout.prompts import PromptEncoder

PETS = "age,kind,Is Tame\n3.0,cat,yes\n?,wolf,no\n12, ,yes\n"
QUESTION = "What is the value of Is Tame? Answer with one of: no, yes."


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
  monkeypatch.chdir(tmp_path)


def read(train, other=None, name="train.csv", **keys):
  """Returns the examples of `other`, or else of `train`. `table__task=x` sets table.task."""
  pathlib.Path(name).write_text(train)
  pathlib.Path("other.csv").write_text(other or "")
  keys = {"data.train": name} | {key.replace("__", "."): x for key, x in keys.items()}
  config = changed(rl_lm.load_config("prpo"), keys)
  return list(datasets.read_source(config, "other.csv" if other else name, "train", None))


def targets(*values):
  return "x,y\n" + "".join(f"a,{value}\n" for value in values)


def test_a_clause_for_each_feature_then_the_question():
  assert [(example.prompt, example.answer) for example in read(PETS)] == [
    (f"age: 3\nkind: cat\n{QUESTION}", "yes"),
    (f"age: missing\nkind: wolf\n{QUESTION}", "no"),
    (f"age: 12\nkind: missing\n{QUESTION}", "yes"),
  ]


def test_the_target_a_worked_answer_and_row_numbers_are_no_features():
  table = "Pets\n,id,Is Tame,why,answer,target\n0,7,yes,so,problem,{labels}\n1,8,no,thus,b,c\n"
  keys = dict(data__answer_field="is_tame", table__ignore="ID", supervised__target_field="why")
  first, _ = read(table, **keys)
  assert (first.prompt, first.answer) == (f"answer: problem\ntarget: {{labels}}\n{QUESTION}", "yes")


def test_a_cell_that_reads_like_a_prompts_column_is_not_taken_for_the_header():
  assert [e.answer for e in read("type,y\nquestion,answer\nb,c\n")] == ["answer", "c"]


def test_labels_and_columns_are_those_of_the_training_rows(caplog):
  new, unlabelled = read(PETS, "Is Tame,extra,kind,age\nmaybe,1,fox,2\n?,1,dog,5\n")
  assert (new.prompt, new.answer) == (f"age: 2\nkind: fox\n{QUESTION}", "maybe")
  assert unlabelled.answer is None and "No training row has the label 'maybe'" in caplog.text
  assert table_row(read(targets(*"abc"), data__filter="answer!=b")[0]).labels == ["a", "c"]


def test_so_is_the_range():
  (example,) = read(targets(2.5, -1.5, "?", 0), targets(100))
  assert example.prompt.endswith("the value of y? Answer with a number, usually -1.5 to 2.5.")
  assert (table_row(example).span, example.answer) == (4, "100")


@pytest.mark.parametrize(
  ("values", "task", "labels"),
  [
    (["10", "2.0", "2"], "", ["2", "10"]),
    (range(10), "", list("0123456789")),
    (range(11), "", []),
    (range(11), "classification", [str(n) for n in range(11)]),
    ([1, 2], "regression", []),
    (["2", "5more", "1.5"], "", ["1.5", "2", "5more"]),
  ],
)
def test_the_task_follows_from_the_targets(values, task, labels):
  assert table_row(read(targets(*values), table__task=task)[0]).labels == labels


def test_what_arff_declares_nominal_stays_a_label():
  classes = [str(n) for n in range(1, 27)]
  header = f"@attribute land {{NA}}\n@attribute y {{{','.join(classes)}}}\n@data\n"
  row = table_row(read(header + "".join(f"NA,{y}\n" for y in classes), name="t.arff")[0])
  assert (row.clauses, row.labels) == (["land: NA\n"], classes)


def test_what_was_guessed_is_said_and_so_is_what_looks_wrong(caplog):
  read("key,size,ok\n" + "".join(f"{n},{n % 3},{'Yy'[n % 2]}\n" for n in range(20)))
  assert "target is 'ok', read as one of 2 labels, from 2 features" in caplog.text
  assert "'key' differs in every row" in caplog.text and "'size' differs" not in caplog.text
  assert "differ only in case" in caplog.text


def test_only_columns_of_quantities_are_rounded():
  table = "a,b,c,d,zip,version,y\n1234567.89,0.000123456,-0.0,1e3,02134,1.10,p\n1,1,1,1,1,beta,q\n"
  prompt = read(table, table__digits=3, table__clause="{name}={value} ", table__question="?")[
    0
  ].prompt
  assert prompt == "a=1234568 b=0.000123 c=0 d=1000 zip=02134 version=1.10 ?"


def test_a_separator_at_the_end_of_each_line_adds_no_column():
  assert read(PETS.replace("\n", ",\n"))[0].prompt == read(PETS)[0].prompt


def test_a_json_row_may_lack_a_key():
  rows = '{"a": true, "y": 1}\n{"a": NaN, "b": [1], "y": 0}'
  prompts = [e.prompt for e in read(rows, name="t.jsonl", table__question="{target}={labels}")]
  assert prompts == ["a: true\nb: missing\ny=0, 1", "a: missing\nb: [1]\ny=0, 1"]


def test_a_table_without_a_header():
  table = "39, Private, <=50K\n50, ?, >50K\n41, Private, <=50K\n"
  prompt = read(table, name="t.data", data__columns="age, work, pay")[1].prompt
  assert (
    prompt == "age: 50\nwork: missing\nWhat is the value of pay? Answer with one of: <=50K, >50K."
  )
  with pytest.raises(UserError, match="seems to have no header"):
    read(table)
  assert len(read("0,1,2\n0,1,2.0\n5,5,3\n")) == 2


@pytest.mark.parametrize(
  ("tables", "keys", "message"),
  [
    ([PETS], dict(data__answer_field="kin"), "names 'kin', which is not a column. Did you mean"),
    ([PETS], dict(table__ignore="agee"), "table.ignore names 'agee'"),
    ([PETS], dict(table__ignore="age,kind"), "has no feature"),
    ([PETS], dict(table__question="{low}"), "In classification, table.question has no {low}"),
    ([PETS], dict(table__clause="{value}"), "must hold just {name} and {value}"),
    ([PETS], dict(table__task="regress"), "Did you mean 'regression'?"),
    ([PETS], dict(data__prompt_field="kind"), "unset data.prompt_field"),
    ([PETS], dict(data__train=""), "Set data.train"),
    ([PETS, "age,Is Tame\n1,no"], {}, "other.csv:2: data.row_function failed: the training rows"),
    ([targets(1, "1.0")], {}, "has only one value"),
    ([targets(*range(11), "none")], {}, "a training row has 'none'"),
    ([targets(*(f"n{n}" for n in range(101)))], {}, "has 101 values"),
    (["x;y\n" + "".join(f"a;{n},5\n" for n in range(11))], {}, "write numbers as 1000.5"),
    ([targets(0.5, 1), targets("high")], {}, "'y' is 'high', which is not a number"),
  ],
)
def test_a_fault_is_named(tables, keys, message):
  with pytest.raises(UserError, match=re.escape(message)):
    read(*tables, **keys)


def test_a_row_that_is_too_long_in_another_order_is_dropped():
  def tokens(text):  # `xb` is one token, so the row `x,y` is shorter where b follows a.
    return re.findall("xb|.", text)

  tokenizer = types.SimpleNamespace(encode=tokens, encode_prompt=tokens, has_chat_template=False)
  encode, keys = PromptEncoder(tokenizer), dict(table__clause="{name}{value}", table__question="=")
  long, short = examples = read("a,b,y\nxx,y,p\nx,y,q\n", **keys)
  orders = itertools.permutations(range(2))
  assert [len(encode(reordered(long, order))) for order in orders] == [5, 6]
  assert fitting("rows", examples, encode, 5) == [short]
  assert fitting("rows", examples, encode, 6) == examples
