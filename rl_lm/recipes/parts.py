"""Does slow work a part at a time, shared out over the hosts, and keeps it for a resume."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from absl import logging

from rl_lm import hosts
from rl_lm.checkpoints import files, sharing
from rl_lm.errors import UserError
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rollout.seeds import Stream
from rl_lm.training.progress import progress_bar
from rl_lm.types import Example

Record: TypeAlias = dict[str, Any]
T = TypeVar("T")
U = TypeVar("U")
_PART = 64


def draw(
  examples: Sequence[Example], count: int, seed: int, stream: Stream, again: bool = False
) -> list[Example]:
  """Picks examples to work on. A larger count keeps the draws of a smaller one, and their parts.

  With `again`, it goes round them again if there are too few.
  """
  order = np.random.default_rng((seed, stream)).permutation(len(examples))
  places = np.resize(order, count) if again else order[:count]
  return [examples[place] for place in places.tolist()]


def parts_of(name: str, items: Sequence[T], size: int) -> Iterator[tuple[int, Sequence[T]]]:
  """Yields each part with its number, under a progress bar. The hosts may stop before each."""
  with progress_bar(name, len(items)) as bar:
    for number, start in enumerate(range(0, len(items), size)):
      hosts.check_stop()
      yield number, (some := items[start : start + size])
      bar.update(len(some))


def read_or_make(path: Path, make: Callable[..., Record], *arguments: Any) -> Record:
  """Returns the JSON file, which `make(*arguments)` fills unless an earlier command has."""
  if not files.exists(path):
    files.write_json(path, make(*arguments))
  return files.read_json(path)


def shared_out(items: Sequence[T], work: Callable[[Sequence[T]], Sequence[U]]) -> list[U]:
  """Has each host do its share of the items. All get every result, in order."""
  count, own = hosts.count(), items[hosts.index() :: hosts.count()]
  shares = hosts.on_each(lambda: work(own) if own else [])
  return [shares[place % count][place // count] for place in range(len(items))]


def in_parts(
  folder: Path,
  who: str,
  settings: Any,
  items: Sequence[Any],
  work: Callable[[Sequence[Any]], list[Record]],
  final: bool,
) -> list[Record]:
  """Returns a record for each item. A part's file is named after its items and the `settings`.

  A record has an `error` if the model, `who`, failed on it. Such items are asked again, unless the
  records are `final`, as they are once a checkpoint depends on them.
  """
  records: list[Record] = []
  for _, some in parts_of(f"asking {who}", items, _PART):
    path = folder / "parts" / f"{fingerprint([settings, some])[:16]}.json"
    own: list[Record] = files.read_json(path)["records"] if files.exists(path) else [{}] * len(some)
    if due := [
      i for i, record in enumerate(own) if not record or ("error" in record and not final)
    ]:
      for place, record in zip(due, shared_out([some[i] for i in due], work), strict=True):
        own[place] = record
      files.write_json(path, {"records": own})
      # A short last part must not stop the run for good, on one prompt that is too long.
      if 2 * len(errors := _errors(own)) > max(len(own), 8):
        raise UserError(f"{_failures(who, errors, len(own))}\nMend that, and run this again.")
    records += own
  if (errors := _errors(records)) and hosts.is_first():
    logging.warning("%s They are left out.", _failures(who, errors, len(records)))
  return records


def check_unchanged(path: Path, inputs: Mapping[str, Any], fixed: bool) -> None:
  """Notes what some work depends on. Once training on it has begun, that is `fixed`."""
  now = json.loads(json.dumps(inputs))
  if fixed and files.exists(path):
    saved = files.read_json(path)
    if changes := [name for name in saved | now if saved.get(name) != now.get(name)]:
      raise UserError(
        f"The workdir holds another run: {', '.join(changes)} changed. Resume it as it was "
        f"started, which {path} shows, or choose a new workdir."
      )
  files.write_json(path, now)


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
  """Writes JSON lines."""
  files.write_bytes(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


@sharing.by_first
def read_traces(path: Path, stage: str) -> list[Example]:
  """Returns a teacher's saved traces as answers. `stage` is what depends on them, for the error."""
  try:
    rows = map(json.loads, path.read_bytes().splitlines())
    return [Example(row["example"], row["prompt"], row["trace"]) for row in rows]
  except (OSError, ValueError, KeyError, TypeError) as error:
    raise UserError(
      f"Cannot read {path}, on which {stage} has begun ({error!r}). Restore it, or choose a new "
      "workdir."
    ) from None


def _errors(records: Sequence[Record]) -> list[str]:
  return [record["error"] for record in records if "error" in record]


def _failures(who: str, errors: Sequence[str], count: int) -> str:
  return f"For {len(errors)} of {count} pairs, {who} failed: {errors[0]}"
