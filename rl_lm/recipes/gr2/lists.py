"""The lists to be reranked: a user's history, a retriever's candidates, and the one they chose."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rl_lm import tasks
from rl_lm.checkpoints import files
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.config import options_of
from rl_lm.data.files import find_files
from rl_lm.data.rows import OddRow
from rl_lm.errors import UserError
from rl_lm.options import check_at_least
from rl_lm.recipes.gr2 import catalog as reading
from rl_lm.recipes.gr2.catalog import Catalog, History, Item, column
from rl_lm.recipes.gr2.retriever import REACH, CoOccurrence
from rl_lm.recipes.gr2.semantic_ids import FILE, IdOptions, read_ids, spelled
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.tasks import shoppers
from rl_lm.types import Example, Group

SECTION = "ranked_lists"
_INSTRUCTION = (
  "Rank the candidates by how likely the user is to choose each one next. Reply in JSON, with your "
  '"reason" and then a "ranking" of all their numbers.'
)


class RankedLists:
  """The row function. It drops a row whose next item is not among its candidates.

  Until a run has made its semantic IDs, prompts number the items in the same count of tokens.

  Args:
    config: Its `data.train` has the histories that the retriever counts.
    catalog: The file of items.
    candidates: How many the retriever proposes, to a row that has no column `candidates`.
    history: How many of the latest items a prompt shows.
    title_characters: How much of each title it shows beside the ID.
    instruct: Whether it has headings and says what to do.
  """

  writes_prompt = True
  split_key = staticmethod(reading.user_of)

  def __init__(
    self,
    *,
    config: ConfigDict,
    catalog: str = "",
    candidates: int = 10,
    history: int = 10,
    title_characters: int = 60,
    instruct: bool = True,
  ) -> None:
    check_at_least(2, SECTION, candidates=candidates)
    check_at_least(1, SECTION, history=history)
    check_at_least(0, SECTION, title_characters=title_characters)
    if not catalog:
      raise UserError(f"No catalogue is named. Pass --config.{SECTION}.catalog=FILE.")
    self._config, self._count, self.longest = config, candidates, history
    self._window = max(history, REACH) + 1  # What the prompt or the retriever reads, and the next.
    self._title_characters, self._instruct = title_characters, instruct
    self.catalog = _catalog(catalog, _stamp(catalog))
    options = IdOptions.of(config)
    options.check_can_name(len(self.catalog))
    powers = [options.codes**level for level in range(options.levels)]
    self._numbers = [
      spelled([place // power % options.codes for power in powers])
      for place in range(len(self.catalog))
    ]
    self._in_log: dict[int, History] = {}

  @classmethod
  def of(cls, config: ConfigDict) -> "RankedLists":
    """Returns the config's."""
    if config.data.row_function != SECTION:
      raise UserError(f"GR2 reads its lists with data.row_function={SECTION}. Set it.")
    return cls(config=config, **options_of(config, SECTION))

  @functools.cached_property
  def histories(self) -> Sequence[History]:
    """All that `data.train` says, also in the rows that are dropped."""
    data = self._config.data
    if data.train == shoppers.CATALOG:
      rows = tasks.generate("shoppers", "train", data.task.train_examples, levels=data.task.levels)
      return reading.row_histories([example.fields for example in rows], self.catalog, sys.maxsize)
    if not data.train:
      raise UserError("The retriever counts the histories of data.train, also to evaluate. Set it.")
    columns = tuple(name.strip() for name in data.columns.split(",") if name.strip())
    return _histories(data.train, self.catalog, columns, _stamp(data.train))

  @functools.cached_property
  def _retriever(self) -> CoOccurrence:
    if self._count > len(self.catalog):
      raise UserError(f"{SECTION}.candidates is above the {len(self.catalog)} items. Lower it.")
    return CoOccurrence(self.histories, len(self.catalog))

  def recognise(self, names: Sequence[str]) -> int:
    """Tells a table's header."""
    return int(reading.has_column(names, reading.ITEM + reading.HISTORY))

  def look_ahead(self, rows: Sequence[Mapping[str, Any]]) -> None:
    """An event of a log gets its history from the file's other rows."""
    self._in_log = {}
    if not any(reading.has_column(row, reading.HISTORY) for row in rows):
      with contextlib.suppress(UserError):  # The row's own turn raises it, with the file and line.
        found = reading.row_histories(rows, self.catalog, self._window)
        self._in_log = dict(zip(map(id, rows), found, strict=True))
    if not reading.has_column(rows[0], ["candidates"]):
      _ = self._retriever  # Or a fault of data.train would be laid to this file's first row.

  def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
    user, items = self._in_log.get(id(row)) or self._history_of(row)
    given = self.catalog.places(column(row, ["candidates"]))
    if given and not len(set(given)) == len(given) > 1:
      raise UserError("its candidates must be two or more, and all different.")
    if given and column(row, reading.ITEM) is None:  # Only to be sampled from.
      return row | self._fields(items, given, None)
    return row | self._listed(History(user, items), given) | {"retrieved": not given}

  def at_every_position(self) -> Iterator[Example]:
    """Yields a list for each item of the training histories that the retriever would propose."""
    for number, (user, items) in enumerate(self.histories):
      for end in range(2, len(items) + 1):
        try:
          fields = self._listed(History(user, items[max(end - self._window, 0) : end]))
        except OddRow:
          continue
        yield Example(f"history {number}:{end}", fields["prompt"], fields["answer"], fields)

  def shown(self, fields: Mapping[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the places of a list's history and of its candidates."""
    return self.catalog.places(fields["history"]), self.catalog.places(fields["candidates"])

  def named(self, place: int, ids: Sequence[str]) -> str:
    """Returns an item as the policy sees it."""
    return f"{ids[place]} {self.catalog.items[place].title[: self._title_characters]}".strip()

  def with_ids(self, example: Example, ids: Sequence[str]) -> Example:
    """Writes a list's prompt with these semantic IDs. Any other example stays as it is."""
    if "candidates" not in example.fields:
      return example
    return dataclasses.replace(example, prompt=self._prompt(*self.shown(example.fields), ids))

  def _history_of(self, row: Mapping[str, Any]) -> History:
    return reading.row_histories([row], self.catalog, self._window)[0]

  def _listed(self, history: History, given: Sequence[int] = ()) -> dict[str, Any]:
    if len(history.items) < 2:
      raise OddRow("no earlier item")
    before, target = history.items[:-1], history.items[-1]
    candidates = given or self._retriever(History(history.user, before), self._count)
    if target not in candidates:
      raise OddRow("a next item that is not among the candidates")
    return self._fields(before, candidates, candidates.index(target) + 1)

  def _fields(
    self, history: Sequence[int], candidates: Sequence[int], rank: int | None
  ) -> dict[str, Any]:
    history, items = history[-self.longest :], self.catalog.items
    return {
      "prompt": self._prompt(history, candidates, self._numbers),
      "history": [items[place].id for place in history],
      "candidates": [items[place].id for place in candidates],
      "incoming_rank": rank,
      "answer": rank and str(rank),
    }

  def _prompt(self, history: Sequence[int], candidates: Sequence[int], ids: Sequence[str]) -> str:
    past = "\n".join(self.named(place, ids) for place in history)
    offered = "\n".join(f"{n}. {self.named(place, ids)}" for n, place in enumerate(candidates, 1))
    if not self._instruct:
      return f"{past}\n{offered}\n"
    return f"The user chose, in order:\n{past}\n\nCandidates:\n{offered}\n\n{_INSTRUCTION}"


def semantic_prompts(
  collect: Collector, *, config: ConfigDict, workdir: Workdir | None
) -> Collector:
  """For evaluations and samples: writes the run's semantic IDs into the prompts."""

  @functools.cache
  def prepared() -> tuple[RankedLists, list[str]]:
    lists, options = RankedLists.of(config), IdOptions.of(config)
    # A run's own copy comes first, as the file that it was taken from may have changed since.
    path = workdir.path / FILE if workdir else Path(FILE)
    if options.file and not (workdir and files.exists(path)):
      path = Path(options.file).expanduser()
    codes = read_ids(path, lists.catalog, options)
    return lists, list(map(spelled, codes.tolist()))

  def collect_with_ids(examples: Sequence[Example], run: Handle) -> Sequence[Group]:
    if not any("candidates" in example.fields for example in examples):
      return collect(examples, run)
    lists, ids = prepared()
    return collect([lists.with_ids(example, ids) for example in examples], run)

  return collect_with_ids


def _stamp(source: str) -> tuple[object, ...]:
  """Each data set has a row function of its own, and they share files that have not changed."""
  paths = [] if source == shoppers.CATALOG else [file.path for file in find_files(source).values()]
  return tuple((os.path.abspath(p), os.stat(p).st_mtime_ns, os.stat(p).st_size) for p in paths)


@functools.lru_cache(1)
def _catalog(source: str, stamp: object) -> Catalog:
  if source == shoppers.CATALOG:
    return Catalog(Item(*item) for item in shoppers.titles().items())
  return reading.read_catalog(source)


@functools.lru_cache(1)
def _histories(
  source: str, catalog: Catalog, columns: Sequence[str], stamp: object
) -> list[History]:
  return reading.read_histories(source, catalog, columns)
