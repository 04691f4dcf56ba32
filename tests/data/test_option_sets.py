import pytest

from rl_lm.commands.datasets import read_source
from rl_lm.config import changed, load_config
from rl_lm.data.option_sets import OptionSets
from rl_lm.data.rows import OddRow
from rl_lm.errors import UserError
from tests.commands.conftest import write_rows

PETS = ["Cat", "Dog", "Eel"]
LETTERED = dict(zip("ABC", PETS, strict=True))
PROMPT = "Which?\nA. Cat\nB. Dog\nC. Eel"


@pytest.mark.parametrize(
  "columns",
  [
    {"options": PETS},
    {"Choices": {"a": "Cat", "b": "Dog", "x": None, "c": "Eel"}},
    {"choices": {"label": ["1", "2", "3"], "text": PETS}},
    {"options": [{"key": key, "value": value} for key, value in LETTERED.items()]},
    {"question": {"stem": "Which?", "choices": [{"label": x, "text": x} for x in PETS]}},
    {"options": "['Cat', 'Dog', 'Eel']"},
    {"opa": "Cat", "opb": "Dog", "opc": "Eel", "opd": ""},
    {**LETTERED, "n": 3},
    {"question": PROMPT},
    {"question": PROMPT, "options": PETS},
  ],
)
def test_layouts_of_options(columns):
  row = OptionSets()({"question": "Which?", "answer": "Dog"} | columns)
  assert (row["prompt"], row["stem"], row["answer"]) == (PROMPT, "Which?", "{B}")
  assert row["options"] == LETTERED


@pytest.mark.parametrize(
  ("answer", "keys"),
  [
    ("{C}", ["C", " c", "(C)", 2, 2.0, "2", "eel", ["C"]]),
    ("{A, C}", ["AC", "C, A", "A and C", "{A;C}", "['A', 'C']", [0, 2], "0,2", ["Eel", "Cat"]]),
    ("{A, C}", [[True, False, True], [1, 0, 1]]),
    ("{}", [[], "{}", "[]", "none"]),
    (None, [None, "None", "", float("nan"), "D", "CAB", "A, Fox", "?", ",", -1, {"A": 1}]),
  ],
)
def test_layouts_of_answers(answer, keys):
  for key in keys:
    row = {"question": "Which?", "options": PETS, "answer": key}
    if answer:
      assert OptionSets()(row)["answer"] == answer, key
    else:
      with pytest.raises(OddRow, match="missing, names no option"):
        OptionSets()(row)


def test_a_key_that_reads_in_two_ways_is_dropped_until_the_user_says_which():
  row = {"question": "1+1?", "options": ["2", "0", "1"], "answer": "2"}
  with pytest.raises(OddRow, match="two ways"):
    OptionSets()(row)
  answers = [OptionSets(key=key)(row)["answer"] for key in ("text", "number", "index")]
  assert answers == ["{A}", "{B}", "{C}"]
  blood = {"question": "Group?", "options": ["O", "A", "AB"], "answer": "A"}
  assert [OptionSets(key=key)(blood)["answer"] for key in ("label", "text")] == ["{A}", "{B}"]
  assert OptionSets()(blood | {"answer": "AB"})["answer"] == "{C}"
  with pytest.raises(OddRow, match="contradicts"):
    OptionSets()(blood | {"answer": "O", "answer_idx": "C"})
  with pytest.raises(UserError, match=r"counts from 1.* option_sets.key=number"):
    OptionSets()(blood | {"answer": "3"})


def read(path, **changes):
  changes = {key.replace("__", "."): value for key, value in changes.items()}
  return read_source(changed(load_config("clarity"), changes), str(path), "train", None)


def test_contexts_chats_templates_and_other_columns(tmp_path):
  row = {"context": ["It barks.", "It digs."], "question": "Which?", "options": PETS, "label": 1}
  path = write_rows(tmp_path / "a.jsonl", [row, row | {"context": []}])
  assert [(e.prompt, e.answer) for e in read(path)] == [
    (f"It barks.\nIt digs.\n{PROMPT}", "{B}"),
    (PROMPT, "{B}"),
  ]
  first = read(path, data__prompt_field="{options}\n{question}")[0]
  assert (first.prompt, first.fields["stem"]) == ("A. Cat\nB. Dog\nC. Eel\nWhich?", "Which?")
  with pytest.raises(UserError, match=r"Put \{options\} in data.prompt_field"):
    read(path, data__prompt_field="{context} {question}")

  chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Which?"}]
  (only,) = read(write_rows(tmp_path / "b.jsonl", [{"messages": chat, "options": PETS, "gold": 0}]))
  assert only.prompt == [chat[0], {"role": "user", "content": PROMPT}]
  assert only.fields["stem"] == "Which?"

  table = tmp_path / "c.csv"
  table.write_text("Frage,Wahl,Wahr\nWhich?,\"['Cat', 'Dog', 'Eel']\",\"0,1\"\n")
  names = dict(data__prompt_field="Frage", data__answer_field="Wahr")
  (only,) = read(table, option_sets__options="Wahl", **names)
  assert (only.prompt, only.answer) == (PROMPT, "{A, B}")
  with pytest.raises(UserError, match=r"set option_sets\.options"):
    read(table, **names)
