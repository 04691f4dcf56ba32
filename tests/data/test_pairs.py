import csv
import json

import pytest

from rl_lm.data import read_examples
from rl_lm.data.pairs import pair_of, preference_pair
from rl_lm.data.rows import OddRow
from rl_lm.errors import UserError
from rl_lm.types import Example


def user(text):
  return {"role": "user", "content": text}


def bot(text):
  return {"role": "assistant", "content": text}


SYSTEM = {"role": "system", "content": "Be brief."}
ASKED, LONGER = [user("Sky?")], [user("Hi"), bot("Hello"), user("Sky?")]
SAID = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant:"


def sides(start, **columns):
  ends = ("Blue", "Red") if isinstance(start, str) else ([bot("Blue")], [bot("Red")])
  return {"chosen": start + ends[0], "rejected": start + ends[1], **columns}


@pytest.mark.parametrize(
  ("row", "prompt"),
  [
    (sides("", prompt="Sky?"), "Sky?"),
    (sides("", question="Sky?", system="Be brief."), [SYSTEM, *ASKED]),
    (sides("", instruction="Name it.", input="Sky"), "Name it.\n\nSky"),
    (sides("", instruction="Sky?", input=""), "Sky?"),
    (sides("", Question="Sky?"), "Sky?"),
    (sides("", Instruction="Name it.", Input="Sky"), "Name it.\n\nSky"),
    (sides([], prompt=LONGER), LONGER),
    (sides([], prompt="Sky?"), ASKED),
    (sides(LONGER), LONGER),
    (sides(ASKED, prompt="Sky?", messages=[*ASKED, bot("Blue")]), ASKED),
    (sides(ASKED, prompt=[SYSTEM, *ASKED]), [SYSTEM, *ASKED]),
    (sides(LONGER[1:], prompt=LONGER[:1]), LONGER),
    ({"prompt": ASKED, "chosen": bot("Blue"), "rejected": bot("Red")}, ASKED),
    (sides(SAID + " "), LONGER),
    (sides(" ", prompt=SAID), LONGER),
  ],
)
def test_each_layout_gives_the_same_pair(row, prompt):
  found = preference_pair(row)
  assert found["prompt"] == prompt
  assert (found["chosen"], found["rejected"], found["probability"]) == ("Blue", "Red", 1)


@pytest.mark.parametrize(
  ("chosen", "rejected", "prompt"),
  [
    ("The sky is blue.", "The sky is black.", "The sky is"),
    ("The sky is blue.", "The sky is blue, no?", "The sky is blue"),
    ("1+11=12", "1+11=13", "1+11="),
    ("天是蓝的", "天是红的", "天是"),
  ],
)
def test_an_implicit_prompt_ends_between_words_and_nothing_is_lost(chosen, rejected, prompt):
  found = preference_pair({"chosen": chosen, "rejected": rejected})
  assert found["prompt"] == prompt
  assert (prompt + found["chosen"], prompt + found["rejected"]) == (chosen, rejected)


@pytest.mark.parametrize(
  ("votes", "expected"),
  [
    ((1, 1, 1), ("true", "", 1)),
    ((2, 2, 1), ("", "true", 2 / 3)),
    (("0", "1", "1"), ("true", "", 5 / 6)),
    ((0, 0, None), ("true", "", 0.5)),
  ],
)
def test_votes_become_a_probability_and_the_better_response_is_chosen(votes, expected):
  row = {"instruction": "Q", "response1": True, "response2": ""}
  found = preference_pair(row | {f"annotator{n}": vote for n, vote in enumerate(votes, 1)})
  assert (found["chosen"], found["rejected"], found["probability"]) == pytest.approx(expected)


@pytest.mark.parametrize(
  ("row", "reason"),
  [
    ({"prompt": "Q", "chosen": "a"}, "neither"),
    ({"prompt": "Q", "chosen": "a", "rejected": "a"}, "equal"),
    ({"prompt": "Q", "chosen": "a", "rejected": None}, "neither text"),
    ({"prompt": "Q", "chosen": "a", "rejected": [bot("b")]}, "one side"),
    (sides("", prompt=" "), "empty"),
    (sides([]), "empty"),
    (sides(""), "no prompt"),
    (sides("It is ", prompt=None), "empty prompt"),
    (sides("It is ", context="Sky?"), "prompt_field"),
    ({"prompt": "Q", "response1": "bad", "response2": "good", "chosen": 2}, "votes"),
    (sides("", prompt="Q", probability=1.5), "probability"),
    ({"chosen": [user("a"), bot("x")], "rejected": [user("b"), bot("y")]}, "differ before"),
    ({"chosen": [user("a"), bot("x")], "rejected": [user("a"), user("y")]}, "does not end"),
    (sides(SAID + " Hm\n\nAssistant: "), "take turns"),
    ({"prompt": "Q", "response1": "a", "response2": "b", "annotator1": 3}, "votes"),
    ({"prompt": "Q", "response1": "a", "response2": "b"}, "votes"),
  ],
)
def test_an_odd_row_says_why(row, reason):
  with pytest.raises(OddRow, match=reason):
    preference_pair(row)


@pytest.fixture
def read(tmp_path):
  def read(rows, suffix="", row_function=preference_pair, **options):
    (path := tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options |= dict(row_function=row_function, require_answer=False)
    return read_examples(f"{path}{suffix}", **options)

  return read


def test_odd_rows_are_counted_by_reason_and_a_file_of_them_is_refused(read, caplog):
  same = {"prompt": "Q", "chosen": "a", "rejected": "a"}
  assert len(read([sides("", prompt="Q"), same, same, {"prompt": "Q"}])) == 1
  assert "dropped 3 of 4" in caplog.text and "2 with two equal responses" in caplog.text
  with pytest.raises(UserError, match=r"none of its 1 rows:\s+1 with neither `chosen`"):
    read([{"question": "Q", "answer": "a"}])


def test_a_named_prompt_keeps_the_responses_whole(read):
  (example,) = read([sides("It is ", post="Sky")], prompt_field="Colour of {post}?")
  assert (example.prompt, example.fields["chosen"]) == ("Colour of Sky?", "It is Blue")


def test_chats_in_the_cells_of_a_table(tmp_path):
  with (tmp_path / "d.csv").open("w", newline="") as file:
    rows = [["chosen", "rejected", "probability"], [*map(json.dumps, sides(ASKED).values()), 0.25]]
    csv.writer(file, delimiter=";").writerows(rows)
  (example,) = read_examples(tmp_path / "d.csv", row_function=preference_pair, require_answer=False)
  assert (example.prompt, pair_of(example)) == (ASKED, ("Red", "Blue", 0.75))


@pytest.mark.parametrize("function", [preference_pair, lambda row: preference_pair(row)])
def test_all_pairs_of_a_dialogue_share_a_split(read, function):
  rows = [
    sides([user(f"Topic {n}"), *later], id=copy)
    for n in range(40)
    for later in ([], [bot("Blue"), user("Sure?")])
    for copy in range(2)
  ]
  found = [read(rows, f"@{split}", function) for split in ("train", "validation", "test")]
  topics = [{example.prompt[0]["content"] for example in examples} for examples in found]
  assert sum(map(len, found)) == 160 and sum(map(len, topics)) == 40


def test_no_wording_moves_a_pair_to_another_split(read):
  rows = [sides("", instruction=f"Name {n}.", input="Sky") for n in range(40)]
  ids = [[e.id for e in read(rows, "@test", prompt_field=x)] for x in ("", "{input} {instruction}")]
  assert ids[0] == ids[1]


def test_an_example_that_is_no_pair_names_the_fix():
  with pytest.raises(UserError, match=r"d:1 has no `chosen`.*preference_pair"):
    pair_of(Example("d:1", "Q"))
