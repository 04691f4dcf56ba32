"""Does slow work a part at a time, shared out over the hosts, and keeps it for a resume."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from absl import logging

from rl_lm import hosts
from rl_lm.checkpoints import files, sharing
from rl_lm.checkpoints.workdir import Workdir
from rl_lm.errors import UserError
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.training.progress import progress_bar
from rl_lm.types import Example

Record: TypeAlias = dict[str, Any]
_PART = 64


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
  with progress_bar(f"asking {who}", len(items)) as bar:
    for start in range(0, len(items), _PART):
      some = items[start : start + _PART]
      path = folder / "parts" / f"{fingerprint([settings, some])[:16]}.json"
      own: list[Record] = (
        files.read_json(path)["records"] if files.exists(path) else [{}] * len(some)
      )
      if due := [
        i for i, record in enumerate(own) if not record or ("error" in record and not final)
      ]:
        for place, record in zip(due, _shared_out([some[i] for i in due], work), strict=True):
          own[place] = record
        files.write_json(path, {"records": own})
        # A short last part must not stop the run for good, on one prompt that is too long.
        if 2 * len(errors := _errors(own)) > max(len(own), 8):
          raise UserError(f"{_failures(who, errors, len(own))}\nMend that, and run this again.")
      records += own
      bar.update(len(some))
  if (errors := _errors(records)) and hosts.is_first():
    logging.warning("%s They are left out.", _failures(who, errors, len(records)))
  return records


def check_unchanged(workdir: Workdir, folder: Path, inputs: Mapping[str, Any]) -> None:
  """Notes what the folder's pairs depend on. Once the run has a checkpoint, that may not change."""
  path, now = folder / "inputs.json", json.loads(json.dumps(inputs))
  if workdir.has_checkpoint and files.exists(path):
    saved = files.read_json(path)
    if changes := [name for name in saved | now if saved.get(name) != now.get(name)]:
      raise UserError(
        f"{workdir.path} holds another run: {', '.join(changes)} changed. Resume it as it was "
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


def _shared_out(
  items: Sequence[Any], work: Callable[[Sequence[Any]], list[Record]]
) -> list[Record]:
  count, own = hosts.count(), items[hosts.index() :: hosts.count()]
  shares = hosts.on_each(lambda: work(own) if own else [])
  return [shares[place % count][place // count] for place in range(len(items))]


def _errors(records: Sequence[Record]) -> list[str]:
  return [record["error"] for record in records if "error" in record]


def _failures(who: str, errors: Sequence[str], count: int) -> str:
  return f"For {len(errors)} of {count} pairs, {who} failed: {errors[0]}"
