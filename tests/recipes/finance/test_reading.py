import json

import pytest

from rl_lm.errors import UserError
from rl_lm.recipes.finance.options import MarketOptions

# Friday, then Monday to Thursday. New York's clocks went forward on the Sunday between.
PRICES = """Date,Close,Adj Close
2015-03-09,1,110
2015-03-05,1,80
2015-03-06,1,100
2015-03-10,1,99
2015-03-11,1,99
2015-03-12,1,99
"""
TEXTS = "time,headline\n2015-03-06T10:00,first\n2015-03-10T10:00,last\n"


@pytest.fixture
def read(tmp_path):
  def opened(prices=PRICES, texts=TEXTS, **options):
    (tmp_path / "p.csv").write_text(prices)
    (tmp_path / "t.csv").write_text(texts)
    return MarketOptions(str(tmp_path / "p.csv"), str(tmp_path / "t.csv"), **options).open(0)

  return opened


def news(market):
  return {day.close.day: [text.text for text in day.texts] for day in market.days}


def test_returns_come_from_adjusted_closes_over_the_days_of_the_texts(read, caplog):
  market = read(texts=f"{TEXTS}2016-01-01,too late\n2015-03-09, \n")
  assert market.changes == pytest.approx([0.25, 0.1, -0.1, 0])
  assert [str(close) for close in market.closes[:2]] == [
    "2015-03-06 16:00:00-05:00",
    "2015-03-09 16:00:00-04:00",
  ]
  for said in ("1 texts from outside", "1 days from before", "1 rows with no text"):
    assert said in caplog.text
  assert news(read(start="2015-03-09", end="2015-03-09")) == {9: [], 10: ["last"]}


@pytest.mark.parametrize(
  ("stamp", "delay", "day"),
  [
    ("2015-03-06T16:00", 0, 6),
    ("2015-03-06T16:00:01", 0, 9),
    ("2015-03-06T20:30Z", 0, 6),
    ("2015-03-09T20:30Z", 0, 10),
    ("Mon Mar 09 19:59:00 +0000 2015", 0, 9),
    ("2015-03-09T13:01", 180, 10),
    ("2015-03-07T12:00", 0, 9),
    ("2015-03-09", 0, 10),
    ("2015-03-09 00:00:00+00:00", 0, 10),
    ("2015-03-09T04:00:00Z", 0, 10),
  ],
)
def test_a_text_is_first_seen_at_the_close_after_it(read, stamp, delay, day):
  assert "it" in news(read(texts=f"{TEXTS}{stamp},it\n", delay_minutes=delay))[day]


def test_a_text_counts_from_when_it_was_published(read):
  texts = "created_at,published_at,text\n2015-03-06T08:00,2015-03-09T18:00,embargoed\n"
  assert news(read(texts=texts)) == {10: ["embargoed"], 11: []}


@pytest.mark.parametrize(
  "row", ["2015-03-{:02} 23:59:59,1,", "2015-03-{:02}T04:00Z,1,", "2015-03-{:02},1,2016-01-01"]
)
def test_news_after_the_close_is_not_traded_at_it_however_the_price_is_stamped(read, row, caplog):
  prices = "\n".join(["date,close,created_at", *map(row.format, (9, 10, 11))])
  market = read(prices, "time,text\n2015-03-10T16:30,earnings\n")
  assert [str(close) for close in market.closes] == ["2015-03-11 16:00:00-04:00"]
  assert ("Moved 3 prices" in caplog.text) == ("23:59" in row)


def test_a_jump_that_may_be_a_split_is_named(read, caplog):
  read()
  assert "split" not in caplog.text
  read(PRICES.replace(",99", ",55"))
  assert "-50% on 2015-03-10" in caplog.text


def test_one_asset_is_picked_and_its_text_stays_text(read):
  texts = "Date,Time,Ticker,Text\n2015-03-06,10:00,A,007\n2015-03-06,09:00,B,no\n"
  texts += "2015-03-06,08:00,,{all}\n"
  assert news(read(texts=texts, asset="A"))[6] == ["{all}", "007"]
  for asset in ("", "C"):
    with pytest.raises(UserError, match="Choose from: A, B"):
      read(texts=texts, asset=asset)


@pytest.mark.parametrize(
  ("table", "tweets"),
  [("price/raw/AB.csv", "tweet/preprocessed/AB/2015-03-06"), ("price/AB.csv", "tweet/AB.jsonl")],
)
def test_stocknet(tmp_path, table, tweets):
  tweet = {"text": ["$", "ab", "up"], "created_at": "Fri Mar 06 23:59:03 +0000 2015"}
  for path, text in ((tmp_path / table, PRICES), (tmp_path / tweets, json.dumps(tweet))):
    path.parent.mkdir(parents=True)
    path.write_text(text)
  assert news(MarketOptions(stocknet=str(tmp_path), asset="AB").open(0)) == {9: ["$ ab up"], 10: []}
  with pytest.raises(UserError, match="Did you mean 'AB'"):
    MarketOptions(stocknet=str(tmp_path), asset="ABC").open(0)


@pytest.mark.parametrize(
  ("keys", "cause"),
  [
    (dict(prices=f"{PRICES}2015-03-13,1,null\n"), r"p\.csv:8: the price 'null'"),
    (dict(prices=f"{PRICES}2015-03-13,1,0\n"), "not a number above 0"),
    (dict(prices=f"{PRICES}2015-03-09,1,5\n"), r"p\.csv:2 has a price for 2015-03-09 too"),
    (dict(prices=f"{PRICES}2015-03-13 00:00+09:00,1,5\n"), "another zone than market.timezone"),
    (dict(texts=f"{TEXTS}Mon Jan 01 00:00:00 +1400 0001,x\n"), "cannot read the time"),
    (dict(prices="Date,Open\n2015-03-09,1\n"), "none of the columns Date, Open holds the price"),
    (dict(texts=f"{TEXTS}03/09/2015,x\n"), r"t\.csv:4: cannot read the time"),
    (dict(texts="date,text\n2001-01-01,x\n"), "None of the 1 texts"),
    (dict(texts=f"{TEXTS}9999-12-31,x\n"), r"t\.csv:4: .* is a placeholder"),
    (dict(timezone="Mars"), "market.timezone"),
    (dict(close="4pm"), "market.close"),
    (dict(start="2016-01-01"), "No day is between"),
    (dict(delay_minutes=-1), "before they exist"),
    (dict(drift=0.0), "market.drift is set, but does nothing"),
  ],
)
def test_bad_input_is_named(read, keys, cause):
  with pytest.raises(UserError, match=cause):
    read(**keys)


def test_files_about_different_assets_are_not_joined(read):
  prices = "date,close,ticker\n2015-03-05,1,AAA\n2015-03-06,2,AAA\n"
  with pytest.raises(UserError, match="prices are of AAA, but the texts are about BBB"):
    read(prices, "time,headline,ticker\n2015-03-06T10:00,up,BBB\n")
  with pytest.raises(UserError, match="over a year"):
    read(delay_minutes=10**12)
