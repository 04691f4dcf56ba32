"""Reads a row of a log as the start of a visit: a history, candidates, and a demonstration."""

import contextlib
import functools
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rl_lm.data.columns import fold_name
from rl_lm.data.rows import OddRow
from rl_lm.errors import UserError
from rl_lm.recipes.gr2 import catalog, semantic_ids
from rl_lm.recipes.sequential_rec.logs import Logs
from rl_lm.recipes.sequential_rec.users import Row
from rl_lm.recipes.sequential_rec.visit import Rules, Visit, filled
from rl_lm.tasks import bait


class VisitRows:
  """A row function. Its options are the section `visit`.

  The visit starts after the row's own item. Its `history` and `candidates` become lists of ids.
  """

  writes_prompt = True
  split_key = staticmethod(catalog.user_of)

  def __init__(self, *, config: ConfigDict) -> None:
    self._config, self._rules = config, Rules(config)
    self._options = options = self._rules.options
    if options.catalog:
      self._catalog = catalog.read_catalog(options.catalog)
    elif config.data.train.startswith("task:"):
      self._catalog = catalog.Catalog(catalog.Item(item, item) for item in bait.KINDS)
    else:
      raise UserError("No catalogue is named. Pass --config.visit.catalog=FILE.")
    self._names = [item.title[: options.title_characters].strip() for item in self._catalog.items]
    if (ids := semantic_ids.IdOptions.of(config)).file:
      codes = semantic_ids.read_ids(Path(ids.file).expanduser(), self._catalog, ids)
      self._names = list(map(semantic_ids.spelled, codes.tolist()))
    self._histories: dict[int, catalog.History] = {}

  def recognise(self, names: Iterable[str]) -> int:
    """Tells the header from a title above it."""
    return len({*map(fold_name, names)} & {*catalog.ITEM, *catalog.HISTORY})

  def look_ahead(self, rows: Sequence[Row]) -> None:
    """An event's history lies in other rows. A faulty row fails again when its line is known."""
    self._histories = {}
    with contextlib.suppress(UserError):
      found = catalog.row_histories(rows, self._catalog, self._options.history)
      self._histories = dict(zip(map(id, rows), found, strict=True))

  def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
    known = self._histories.pop(id(row), None)
    user, history = known or self._own_history(row)
    candidates = [*dict.fromkeys(self._catalog.places(catalog.column(row, ["candidates"])))]
    if (is_logged := self._options.user == "logged") or not candidates:
      logs = self._logs
      if not history:
        raise OddRow("no history")
      if not (candidates := candidates or logs.candidates(user, history, self._options.candidates)):
        raise OddRow("the whole catalogue in their history")
    numbered = (f"{number}. {self._names[item]}" for number, item in enumerate(candidates, 1))
    texts = {"history": (self._names[item] for item in history), "candidates": numbered}
    row = {
      **row,
      "history": [self._catalog.items[item].id for item in history],
      "candidates": [self._catalog.items[item].id for item in candidates],
      "prompt": filled(self._options.prompt, **{k: "\n".join(x) for k, x in texts.items()}),
      "answer": None,
      **({"logged": logs.describe(user, history, candidates)} if is_logged else {}),
    }
    return row | {"demonstration": self._demonstration(row)}

  def _own_history(self, row: Row) -> catalog.History:
    return catalog.row_histories([row], self._catalog, self._options.history)[0]

  @functools.cached_property
  def _logs(self) -> Logs:
    data = self._config.data
    if not data.train or data.train.startswith(("task:", "tfds:")):
      raise UserError(
        "the logged user and the candidates come from the files of data.train, also in an "
        "evaluation. Name those, or for task:bait set visit.user=bait."
      )
    columns = [name.strip() for name in data.columns.split(",") if name.strip()]
    return Logs(self._catalog, catalog.read_histories(data.train, self._catalog, columns))

  def _demonstration(self, row: Row) -> str:
    """Plays a visit as a model of clicks would, drawing items by their chances when alone."""
    draw, visit, turns = random.Random(ascii(row["prompt"])), Visit(self._rules, row), list[str]()
    while not visit.is_over:
      weights = {
        str(number): self._rules.reaction(row, visit.clicked, (item,))[0][0] + 1e-9
        for number, item in enumerate(row["candidates"], 1)
      }
      order = sorted(weights, key=lambda number: draw.expovariate(weights[number]))
      turns.append(" ".join(order[: self._options.slate]))
      visit.play(turns[-1:])
    return "\n".join(turns)
