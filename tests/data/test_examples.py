import datetime
import json
import re
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_lm.data import read_examples
from rl_lm.errors import UserError
from rl_lm.types import Example

GOOD = {"prompt": "1+1?", "answer": "2"}
USER = {"role": "user", "content": "1+1?"}


@pytest.fixture
def read(tmp_path):
  def write_and_read(*rows, name="d.jsonl", **options):
    lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
    (tmp_path / name).write_text("\n".join(lines))
    return list(read_examples(tmp_path / name, **options))

  return write_and_read


def test_an_example_keeps_its_whole_row(read):
  row = {"question": " 3+4? ", "answer": "3+4=<<3+4=7>>7\n#### 7", "tags": [1.5, None]}
  assert read("", row) == [Example("d.jsonl:2", " 3+4? ", row["answer"], row)]


@pytest.mark.parametrize(
  "typed", ["7", "-3", "1.50", "1e3", "2.0", "0." + "3" * 30, "9" * 30, "true"]
)
def test_json_numbers_become_text_as_typed(read, typed):
  [example] = read(f'{{"prompt": "x", "reward_model": {{"ground_truth": {typed}}}}}')
  assert example.answer == typed
  value = example.fields["reward_model"]["ground_truth"]
  assert (type(value), value) == (type(json.loads(typed)), json.loads(typed))


def test_csv_answers_stay_text(read):
  examples = read("Question, Answer", "x,025", 'y,"1,000"', "z,NA", "w,0", name="d.csv")
  assert [example.answer for example in examples] == ["025", "1,000", "NA", "0"]


@pytest.mark.parametrize(
  ("row", "options"),
  [
    ({"problem": "p", "solution": "worked", "answer": "a"}, {}),
    ({"question": "other", "prompt": "p", "target": "a"}, {}),
    ({"quiz": "p", "solution": [True], "solution_text": "a"}, {}),
    ({" Question": "p", "Final Answer": "a"}, {}),
    ({"question": {"problem": "p", "ground_truth_answer": "a"}}, {}),
    ({"My Text": "p", "GOLD": "a"}, {"prompt_field": "my text", "answer_field": "gold"}),
    ({"prompt": "p", "reward_model.ground_truth": "a"}, {}),
    ({**GOOD, "x": {"y": {"z": "p"}}, "w": "a"}, {"prompt_field": "x.y.z", "answer_field": "w"}),
  ],
)
def test_fields_are_found(read, row, options):
  [example] = read(row, **options)
  assert (example.prompt, example.answer) == ("p", "a")


def test_answers_may_be_optional(read):
  def answers(*rows):
    return [example.answer for example in read(*rows, require_answer=False)]

  assert answers({"prompt": "x"}) == [None]
  assert answers({"prompt": "x"}, GOOD, {**GOOD, "answer": 0}) == [None, "2", "0"]
  assert answers({**GOOD, "answer": ["for", "my", "reward"]}) == [None]


@pytest.mark.parametrize("answer", [{}, {"answer": ""}, {"answer": float("nan")}])
def test_a_few_rows_without_an_answer_are_dropped_and_many_refused(read, caplog, answer):
  bad, fault = {"prompt": "x", **answer}, "d.jsonl:2: the answer 'answer' is missing or empty"
  assert len(read(GOOD, bad)) == 1
  assert len(read(GOOD, bad, bad, *[GOOD] * 37)) == 38
  assert "Dropped 2 of 40 rows" in caplog.text and fault in caplog.text
  with pytest.raises(UserError, match=f"{fault}. 2 of the 39 rows"):
    read(GOOD, bad, bad, *[GOOD] * 36)


def test_a_file_is_not_dropped_whole(read):
  with pytest.raises(UserError, match="1 of the 1 rows"):
    read({**GOOD, "answer": None})


def test_a_template_does_not_put_the_answer_in_its_box(read):
  assert read(GOOD, prompt_field=r"{prompt} \boxed{answer}")[0].prompt == r"1+1? \boxed{answer}"


def test_verl_parquet(tmp_path):
  chat = [{"role": "system", "content": "Be brief.", "name": "rules"}, USER]
  rows = [{"prompt": chat, "reward_model": {"ground_truth": n}} for n in (2, None)]
  pq.write_table(pa.Table.from_pylist(rows), tmp_path / "d.parquet")
  example = read_examples(tmp_path / "d.parquet", require_answer=False)[0]
  assert (example.id, example.prompt, example.answer) == ("d.parquet:1", chat, "2")
  assert len(read_examples(tmp_path / "d.parquet")) == 1


def test_a_chat_may_hold_tool_calls(read):
  call = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}
  chat = [USER, call, {"role": "tool", "content": "2"}]
  assert read({"messages": chat, "answer": 2})[0].prompt == chat


@pytest.mark.parametrize(
  ("row", "message"),
  [
    ({"answer": "2"}, "the prompt 'prompt' is missing or empty"),
    ({**GOOD, "prompt": " \n"}, "the prompt 'prompt' is missing or empty"),
    ({**GOOD, "prompt": []}, "the prompt 'prompt' is missing or empty"),
    ({**GOOD, "prompt": 7}, "the prompt 'prompt' is 7. Set data.prompt_field"),
    ({**GOOD, "prompt": [USER, "hi"]}, "message 2 of 'prompt' is 'hi'. Write each message as"),
    ({**GOOD, "prompt": [{"role": "user"}]}, "message 1 of 'prompt' is {'role': 'user'}"),
    ({**GOOD, "prompt": [{**USER, "role": "usr"}]}, "message 1 of 'prompt' has the role 'usr'"),
    ({**GOOD, "prompt": [{**USER, "content": ""}]}, "the prompt 'prompt' has no user text"),
    ({**GOOD, "prompt": [USER, {**USER, "role": "assistant"}]}, "the prompt 'prompt' ends with"),
    ({**GOOD, "prompt": "cut \ud83d"}, "'prompt' holds '\\ud83d', which is half of a character"),
    ({**GOOD, "prompt": "[{'role': 'user', 'con"}, "the prompt 'prompt' starts like chat"),
    ({**GOOD, "prompt": [{**USER, "content": [{"type": "image"}]}]}, "message 1 of 'prompt' is"),
    ({**GOOD, "answer": "#REF!"}, "the answer 'answer' is the spreadsheet error #REF!"),
    ({**GOOD, "answer": [1, 2]}, "the answer 'answer' is [1, 2]. Set data.answer_field"),
  ],
)
def test_a_bad_row_is_reported_with_its_line(read, row, message):
  with pytest.raises(UserError, match=re.escape(f"d.jsonl:3: {message}")):
    read(GOOD, "", row)


@pytest.mark.parametrize(
  ("row", "options", "message"),
  [
    ({"q": "x", "a": 1}, {}, "usual name for prompts. Set data.prompt_field to one of: 'q', 'a'."),
    ({"prompt": "x", "m": {"gt": 1}}, {}, "data.answer_field to one of: 'prompt', 'm', 'm.gt'."),
    (GOOD, {"prompt_field": "prompt.text"}, "d.jsonl:1: there is no column 'prompt.text'"),
    (GOOD, {"answer_field": "gold", "require_answer": False}, "there is no column 'gold'"),
    (GOOD, {"prompt_field": "{promt}?"}, "no column 'promt'. Did you mean 'prompt'?"),
    ({**GOOD, "answer": {"text": "2"}}, {}, "a dotted name reaches a nested field"),
  ],
)
def test_a_missing_column_lists_the_ones_there_are(read, row, options, message):
  with pytest.raises(UserError, match=re.escape(message)):
    read(row, **options)


@pytest.mark.parametrize(
  ("name", "text"), [("d.jsonl", "\n"), ("d.json", "[ ]"), ("d.csv", ""), ("d.csv", "prompt\n")]
)
def test_an_empty_data_set(read, name, text):
  with pytest.raises(UserError, match=f"{name} has no rows"):
    read(text, name=name)


@pytest.mark.parametrize(
  "prompt",
  [
    json.dumps([USER]),
    repr([{**USER, "role": "User"}]),
    [{**USER, "content": [{"type": "text", "text": "1+1?"}]}],
  ],
)
def test_other_spellings_of_a_chat(read, prompt):
  assert read({**GOOD, "prompt": prompt})[0].prompt == [USER]


def test_a_chat_in_a_cell_may_hold_a_line_break(read):
  [example] = read({**GOOD, "prompt": '[{"role": "user", "content": "a\n\tb"}]'})
  assert example.prompt == [{**USER, "content": "a\n\tb"}]


def test_a_template_joins_columns_that_would_be_left_out(read, caplog):
  row = {"question": "Why?", "context": ["A", "B"], "options": {"A": "x", "B": 2}, "answer": "x"}
  assert read(row)[0].prompt == "Why?"
  assert "data.prompt_field='{question} {context} {options}'" in caplog.text
  template = "{Context}\n{question}\n{options}\nUse \\boxed{}."
  assert read(row, prompt_field=template)[0].prompt == "A\nB\nWhy?\nA. x\nB. 2\nUse \\boxed{}."


def test_two_answer_columns_are_refused_only_if_they_disagree(read):
  rows = [{**GOOD, "target": target} for target in (2, "So it is 2.", None, 3)]
  assert [example.answer for example in read(*rows[:3])] == ["2"] * 3
  with pytest.raises(UserError, match=r"d\.jsonl:4: 'answer' is '2' but 'target' is 3\. Set data"):
    read(*rows)


def test_a_decimal_comma_is_not_guessed_at(read, caplog):
  lines = ("question;answer", "x;1,000", "y;1, 5", "z;1.5")
  assert [example.answer for example in read(*lines, name="d.csv")] == ["1,000", "1, 5", "1.5"]
  assert "d.csv:2: in answers such as '1,000'" in caplog.text
  for answer in ("12,5", "0,125", "1.000,5", "1 000,50"):
    with pytest.raises(UserError, match=f"d.csv:5: the answer '{answer}' may have a decimal comma"):
      read(*lines, f"w;{answer}", name="d.csv")


def test_numbers_inside_a_wrapper_are_kept_as_typed(read):
  assert read('{"data": [{"prompt": "x", "answer": 1.50}]}')[0].answer == "1.50"


def test_parquet_values_that_json_lacks(tmp_path):
  row = {**GOOD, "day": datetime.date(2024, 2, 29), "image": b"\xff"}
  pq.write_table(pa.Table.from_pylist([row]), tmp_path / "d.parquet")
  assert read_examples(tmp_path / "d.parquet")[0].fields == row


def test_examples_take_little_more_memory_than_their_file(tmp_path):
  path = tmp_path / "d.jsonl"
  rows = ({"prompt": [{**USER, "content": f"{n}+1?"}], "answer": n + 1} for n in range(3000))
  path.write_text("\n".join(map(json.dumps, rows)))
  tracemalloc.start()
  examples = read_examples(path)
  held = tracemalloc.get_traced_memory()[0]
  tracemalloc.stop()
  assert examples[-1].answer == "3000" and held < 3 * path.stat().st_size
