"""Reads a user's price and text files, or a StockNet folder, into a market."""

import dataclasses
import datetime
import itertools
import math
import re
import zoneinfo
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging

from rl_lm.data.columns import is_blank
from rl_lm.data.files import find_files, read_file
from rl_lm.data.json_rows import read_json
from rl_lm.data.rows import Row
from rl_lm.errors import UserError, suggest
from rl_lm.recipes.finance.market import Market, Text

# A text may be written long before it is published, and a price is recorded after it was traded.
_EVENT, _RECORD = (
  ("timestamp", "datetime", "time", "date"),
  ("availableat", "publishedat", "createdat"),
)
# The columns that are looked for, the preferred first, without regard to case, spaces and _.
_COLUMNS = {
  "time": (*_RECORD, *_EVENT),
  "day": (*_EVENT, *_RECORD),
  "price": ("adjclose", "adjustedclose", "close", "price"),
  "text": ("text", "headline", "title"),
  "asset": ("asset", "ticker", "symbol"),
}
_TWITTER_TIME = "%a %b %d %H:%M:%S %z %Y"
_UTC = datetime.timedelta(0)
_LONGEST_DELAY = 365 * 24 * 60
_SPLIT_RATIO = 1.4  # Below that of a split of 3 for 2.


@dataclasses.dataclass(frozen=True)
class MarketFiles:
  """Where a real market is, and how to read its times. docs/finance.md describes each key."""

  prices: str = ""
  texts: str = ""
  stocknet: str = ""
  asset: str = ""
  start: str = ""
  end: str = ""
  timezone: str = "America/New_York"
  close: str = "16:00"
  delay_minutes: int = 180

  def read(self) -> Market:
    """Returns the days that both the prices and the texts cover."""
    if self.delay_minutes < 0:
      raise UserError("market.delay_minutes is below 0, which would read texts before they exist.")
    if self.delay_minutes > _LONGEST_DELAY:
      raise UserError(f"market.delay_minutes is {self.delay_minutes}, which is over a year.")
    price_rows, text_rows = map(list, self._stocknet_rows() if self.stocknet else self._own_rows())
    priced, written = (_assets(rows) for rows in (price_rows, text_rows))
    if not self.asset and len(priced) == len(written) == 1 and priced != written:
      raise UserError(f"The prices are of {min(priced)}, but the texts are about {min(written)}.")
    prices, texts = self._prices(price_rows), self._texts(text_rows)
    closes = sorted(prices)
    covered = [text for text in texts if closes[0] < text.time <= closes[-1]]
    if not covered:
      raise UserError(
        f"None of the {len(texts)} texts falls within the prices, which run from {closes[0]} to "
        f"{closes[-1]}. Check the files' dates and market.asset."
      )
    if len(covered) < len(texts):
      logging.warning("Left out %d texts from outside the prices.", len(texts) - len(covered))
    values = np.array([prices[close] for close in closes])
    market = self._trimmed(Market(closes[1:], values[1:] / values[:-1] - 1, covered))
    if jumps := [d for d in market.days if not 1 / _SPLIT_RATIO < 1 + d.change < _SPLIT_RATIO]:
      logging.warning(
        "The price jumps on %d days, first by %+.0f%% on %s. If that is a split, give adj_close.",
        *(len(jumps), 100 * jumps[0].change, jumps[0].close.date()),
      )
    return market

  def _trimmed(self, market: Market) -> Market:
    """Keeps the days from the first text to the last that are wanted, and the close after them."""
    start = parsed("market.start", datetime.date, self.start or "0001-01-01")
    end = parsed("market.end", datetime.date, self.end or "9999-12-31")
    days = market.days
    first, last = np.flatnonzero([bool(day.texts) for day in days])[[0, -1]]
    kept = [n for n in range(first, last + 1) if start <= days[n].close.date() <= end]
    if not kept:
      raise UserError(
        f"No day is between market.start and market.end. The texts run from "
        f"{days[first].close.date()} to {days[last].close.date()}."
      )
    if outside := len(days) - len(days[first : last + 2]):
      logging.warning("Left out %d days from before the first text or after the last.", outside)
    span = slice(kept[0], kept[-1] + 2)
    texts = [text for day in days[span] for text in day.texts]
    return Market(market.closes[span], market.changes[span], texts)

  def _own_rows(self) -> tuple[Iterable[tuple[str, Row]], Iterable[tuple[str, Row]]]:
    if not (self.prices and self.texts):
      raise UserError("A market needs both market.prices and market.texts, or market.stocknet.")
    return _rows(self.prices), _rows(self.texts)

  def _stocknet_rows(self) -> tuple[Iterable[tuple[str, Row]], Iterable[tuple[str, Row]]]:
    """StockNet has a file of tweets for each day. They may also be joined, one for each stock."""
    if self.prices or self.texts:
      raise UserError("Set either market.stocknet, or market.prices and market.texts.")
    root = Path(self.stocknet).expanduser()
    tables = {p.stem: p for p in (*root.glob("price/*.csv"), *root.glob("price/raw/*.csv"))}
    if not tables:
      raise UserError(f"market.stocknet: {root} has no price/raw/*.csv and no price/*.csv.")
    if self.asset not in tables:
      raise UserError(f"market.asset is {self.asset!r}. {suggest(self.asset, tables)}")
    places = [f"preprocessed/{self.asset}/[!.]*", f"raw/{self.asset}/[!.]*", f"{self.asset}.jsonl"]
    tweets = next(filter(None, (sorted(root.glob(f"tweet/{place}")) for place in places)), None)
    if not tweets:
      raise UserError(f"market.stocknet: {root / 'tweet'} has no tweets about {self.asset}.")
    rows = ((f"{p}:{row.place}", row) for p in tweets for row in read_json(str(p), _known))
    return _rows(str(tables[self.asset])), rows

  def _prices(self, rows: Iterable[tuple[str, Row]]) -> dict[datetime.datetime, float]:
    close = parsed("market.close", datetime.time, self.close)
    prices: dict[datetime.datetime, float] = {}
    seen: dict[datetime.date, str] = {}
    late = []
    for where, row in self._of_asset(rows):
      time, cell = self._time(where, row, "day", close), _cell(where, row, "price")
      # Or news from after the close would be traded at the price from before it.
      if time > (closing := datetime.datetime.combine(time.date(), close, time.tzinfo)):
        time = closing
        late.append(where)
      try:
        price = float(str(cell).replace(",", ".") if row.decimal_commas else cell)
      except (TypeError, ValueError, OverflowError):
        price = math.nan
      if not 0 < price < math.inf:
        raise UserError(f"{where}: the price {cell!r} is not a number above 0. Mend or remove it.")
      if (earlier := seen.setdefault(time.date(), where)) != where:
        raise UserError(f"{where}: {earlier} has a price for {time.date()} too. Keep one a day.")
      prices[time] = price
    if late:
      logging.warning(
        "Moved %d prices back to market.close (%s), the first at %s. If they could be traded as "
        "late as they are stamped, set it later.",
        *(len(late), self.close, late[0]),
      )
    if len(prices) < 2:
      raise UserError(f"There are {len(prices)} prices, and a return needs two.")
    return prices

  def _texts(self, rows: Iterable[tuple[str, Row]]) -> list[Text]:
    texts, empty = [], []
    delay = datetime.timedelta(minutes=self.delay_minutes)
    for where, row in self._of_asset(rows):
      cell = _cell(where, row, "text")
      text = " ".join(map(str, cell)) if isinstance(cell, list) else "" if is_blank(cell) else cell
      if str(text).strip():
        # A date alone does not say that the text came before that day's close.
        time = self._time(where, row, "time", datetime.time.max)
        texts.append(Text(time + delay, str(text), where))
      else:
        empty.append(where)
    if empty:
      logging.warning("Left out %d rows with no text, the first at %s.", len(empty), empty[0])
    return texts

  def _of_asset(self, rows: Iterable[tuple[str, Row]]) -> list[tuple[str, Row]]:
    """A row that names no asset is about any."""
    named = [(str(_found(row, "asset").get("asset") or ""), where, row) for where, row in rows]
    assets = {asset for asset, _, _ in named} - {""}
    if assets and self.asset not in assets and (self.asset or len(assets) > 1):
      raise UserError(
        f"{named[0][1]}: market.asset is {self.asset!r}, but must be one of the file's. "
        f"{suggest(self.asset, assets)}"
      )
    return [(w, row) for asset, w, row in named if not self.asset or asset in ("", self.asset)]

  def _time(self, where: str, row: Row, kind: str, usual: datetime.time) -> datetime.datetime:
    """Midnight is how tables write a date alone, so it too gets the `usual` time of day."""
    try:
      zone = zoneinfo.ZoneInfo(self.timezone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
      raise UserError(
        f"market.timezone: {self.timezone!r} is unknown. Give a name such as Europe/London."
      ) from None
    cell = str(_cell(where, row, kind)).strip()
    try:
      if cell[:1].isalpha():
        return datetime.datetime.strptime(cell, _TWITTER_TIME).astimezone(zone)
      time = datetime.datetime.fromisoformat(cell)
    except (ValueError, OverflowError):
      raise UserError(
        f"{where}: cannot read the time {cell!r}. Write 2015-03-02 or 2015-03-02T09:30-05:00."
      ) from None
    if not datetime.MINYEAR < time.year < datetime.MAXYEAR:  # A zone or a delay would overflow.
      raise UserError(f"{where}: the time {cell!r} is a placeholder. Mend or remove it.")
    local = time.astimezone(zone) if time.tzinfo else time.replace(tzinfo=zone)
    # Feeds also write the market's midnight in UTC. In a third zone, it is a time like any other.
    if local.time() == datetime.time.min and time.utcoffset() in (None, _UTC, local.utcoffset()):
      return datetime.datetime.combine(local.date(), usual, zone)
    if time.time() != datetime.time.min:
      return local
    if kind == "day" and time.utcoffset():
      raise UserError(
        f"{where}: {cell!r} is a day in another zone than market.timezone ({self.timezone}). Set "
        "that and market.close to the exchange's."
      )
    return max(datetime.datetime.combine(time.date(), usual, zone), local)


def _rows(source: str) -> Iterator[tuple[str, Row]]:
  for file in find_files(source).values():
    yield from ((f"{file.path}:{row.place}", row) for row in read_file(file.path, _known))


def _assets(rows: Iterable[tuple[str, Row]]) -> set[str]:
  return {str(_found(row, "asset").get("asset") or "") for _, row in rows} - {""}


def _plain(name: str) -> str:
  return re.sub(r"[\s_]", "", name.lower())


def _known(names: Iterable[str]) -> int:
  return len({*map(_plain, names)} & {*itertools.chain(*_COLUMNS.values())})


def _found(row: Row, kind: str) -> dict[str, Any]:
  """Returns the row's cell of that kind under the kind's name, or nothing."""
  cells = {_plain(name): value for name, value in row.fields.items()}
  if {"date", "time"} <= cells.keys():
    cells["time"] = f"{cells['date']} {cells['time'] or ''}"
  return next(({kind: cells[name]} for name in _COLUMNS[kind] if name in cells), {})


def _cell(where: str, row: Row, kind: str) -> Any:
  if not (found := _found(row, kind)):
    raise UserError(
      f"{where}: none of the columns {', '.join(row.fields)} holds the {kind}. Name one as any of "
      f"{', '.join(_COLUMNS[kind])}."
    )
  return found[kind]


def parsed(key: str, kind: Any, text: str) -> Any:
  """Returns the date or the time of day that a config key holds."""
  try:
    return kind.fromisoformat(text)
  except ValueError:
    example = "2015-03-02" if kind is datetime.date else "16:00"
    raise UserError(f"{key} is {text!r}, but must be written as {example} is.") from None
