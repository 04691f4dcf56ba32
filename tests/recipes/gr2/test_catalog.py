import json

import pytest

from rl_lm.errors import UserError
from rl_lm.recipes.gr2.catalog import (
  Catalog,
  History,
  Item,
  plain,
  read_catalog,
  read_histories,
  row_histories,
)
from tests.helpers import tiny_card

CATALOG = Catalog(Item(str(n), f"thing {n}") for n in range(10, 20))


def written(folder, name, text):
  (folder / name).write_text(text)
  return str(folder / name)


def test_items_are_read_from_an_object_or_a_table(tmp_path):
  pen = {
    "title": "Pen &amp; ink",
    "brand": "Bic",
    "description": "['<b>Blue</b>', '<!-- p {} -->']",
  }
  keyed = written(tmp_path, "items.json", json.dumps({"7": pen, "x": {"title": "Cup"}}))
  table = written(tmp_path, "items.csv", "ASIN,Name,Category\n7,Pen & ink,Bic Blue\nx,Cup,\n")
  expected = [Item("7", "Pen & ink", "Bic Blue"), Item("x", "Cup")]
  assert read_catalog(keyed).items == read_catalog(table).items == expected


def test_no_text_of_an_item_is_a_token():
  text = plain("a <|end|> &lt;|end|&gt; <a_1> <sid_end> [INST] 1 < 2")
  assert text == "a < |end|> < |end|> < a_1> < sid_end> [ INST] 1 < 2"
  assert tiny_card().tokenizer.stop_ids[0] not in tiny_card().tokenizer.encode(text)


@pytest.mark.parametrize(
  ("text", "message"),
  [
    ("id,title\n1,a\n1,b\n", r"items.csv:3: the id '1' is also that of .*:2"),
    ("title\na\nb\n", "has no id"),
    ("id,title\n1,a\n2,\n", "items.csv:3: the item has no text"),
    ("id,title\n1,a\n", "at least 2"),
  ],
)
def test_a_bad_catalogue_is_refused(tmp_path, text, message):
  with pytest.raises(UserError, match=message):
    read_catalog(written(tmp_path, "items.csv", text))


def test_a_users_overlapping_rows_are_joined(tmp_path):
  rows = ['u,"[11, 12]",13', "u,10,11", "v,10|11,12", "u,12 13,14", "u,18,19", "u,12,13"]
  path = written(tmp_path, "rows.csv", "\n".join(["user_id,history,item_id", *rows]))
  assert sorted(read_histories(path, CATALOG)) == [
    History("u", (0, 1, 2, 3, 4)),
    History("u", (8, 9)),
    History("v", (0, 1, 2)),
  ]


def test_a_log_is_put_in_order_of_time(tmp_path):
  events = [("u", 12, "100"), ("v", 15, "2020-01-01"), ("u", 10, "9"), ("u", 11.0, "10")]
  rows = [dict(zip(("user", "item", "time"), event, strict=True)) for event in events]
  path = written(tmp_path, "log.json", json.dumps(rows))
  assert read_histories(path, CATALOG) == [History("u", (0, 1, 2)), History("v", (5,))]
  assert [own.items for own in row_histories(rows, CATALOG, 2)] == [(1, 2), (5,), (0,), (0, 1)]


def test_a_split_takes_whole_users(tmp_path):
  lines = [f"u{user},{item}" for user in range(30) for item in (10, 11, 12)]
  path = written(tmp_path, "log.csv", "\n".join(["user,item", *lines]))
  train, test = (read_histories(f"{path}@{split}", CATALOG) for split in ("train", "test"))
  assert {own.items for own in train + test} == {(0, 1, 2)}
  assert not {own.user for own in train} & {own.user for own in test}


@pytest.mark.parametrize(
  ("text", "message"),
  [
    ("user,history\nu,10 99\n", "rows.csv:2: the item '99' is not in the catalogue"),
    ("who,item\nu,10\n", "needs a history"),
    ("user,item,time\nu,10,soon\n", "neither a number nor an ISO date"),
    ("user,item\nu,10\nv,11\n", "no user has two items"),
  ],
)
def test_bad_histories_are_refused(tmp_path, text, message):
  with pytest.raises(UserError, match=message):
    read_histories(written(tmp_path, "rows.csv", text), CATALOG)


@pytest.mark.parametrize("user, warned", [("", True), ("ann", False)])
def test_overlapping_rows_with_no_user_bring_a_warning(tmp_path, caplog, user, warned):
  rows = f"user_id,history\n{user},10 11 12\n{user},10 11 12 13\n"
  read_histories(written(tmp_path, "h.csv", rows), CATALOG)
  assert ("1 of 2 rows name no user" in caplog.text) == warned
