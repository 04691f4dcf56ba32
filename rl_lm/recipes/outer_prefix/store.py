"""Keeps a run's prefixes as text, so that a stopped build goes on and a resume finds the same."""

import collections
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from rl_lm import hosts
from rl_lm.checkpoints import files, sharing
from rl_lm.errors import UserError
from rl_lm.recipes.parts import parts_of, write_rows
from rl_lm.types import Example

# Has `prefix`, and `dropped`, which says why that is not used, or is None. The rest is for people.
Row: TypeAlias = dict[str, Any]

FAILED = "failed"
PART_SIZE = 256
# So many solutions are not all lost by chance.
_TELLING = 8


def digest(value: Any) -> str:
  """Returns 16 hexadecimal digits that stand for a prompt, or for settings."""
  return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


class PrefixStore:
  """A row for each prompt, in a subfolder that rows made with other `settings` do not share."""

  def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
    self._folder, self._settings = folder / digest(settings), settings
    self._rows = _read(self._folder)

  def prefix_of(self, example: Example) -> str:
    """Returns its prefix, which is empty if it was dropped or never built."""
    prefix, dropped = self._rows.get(digest(example.prompt), ("", None))
    return "" if dropped else prefix

  def missing(self, examples: Iterable[Example], retry: bool = False) -> list[Example]:
    """Returns an example for each prompt that has no row yet or, with `retry`, a failed one."""
    by_key = {digest(example.prompt): example for example in examples}
    return [
      example
      for key, example in by_key.items()
      if key not in self._rows or (retry and self._rows[key][1] == FAILED)
    ]

  def fill(
    self, examples: Sequence[Example], write: Callable[[Sequence[Example]], Sequence[Row]]
  ) -> None:
    """Adds their rows, a file at a time, and then says how many of all are kept."""
    if examples:
      for _, part in parts_of("prefixes", examples, PART_SIZE):
        self._add(part, write(part))
    if self._rows:
      self._report()

  def _add(self, examples: Sequence[Example], rows: Sequence[Row]) -> None:
    rows = [
      {"example": example.id, "key": digest(example.prompt), **row}
      for example, row in zip(examples, rows, strict=True)
    ]
    self._check_few_failed([row for row in rows if row["key"] not in self._rows])
    write_rows(files.unused(self._folder, "part-{}.jsonl"), rows)
    self._rows |= {row["key"]: (row["prefix"], row["dropped"]) for row in rows}

  def _check_few_failed(self, new: Sequence[Row]) -> None:
    """Most fail in an outage. Their part is then not saved, so the next run asks for it again."""
    causes = [row["cause"] for row in new if row["dropped"] == FAILED]
    most = len(new) >= _TELLING and 2 * len(causes) > len(new)
    if most or (not self._rows and len(causes) == len(new)):
      raise UserError(
        f"The weak model failed on {len(causes)} of {len(new)} prompts: {causes[0]}\nCheck the "
        "section `weak`, and that its context holds a prompt and outer_prefix.max_tokens. The "
        "same command then goes on."
      )

  def _report(self) -> None:
    dropped = collections.Counter(why for _, why in self._rows.values() if why)
    kept, reasons = len(self._rows) - dropped.total(), dict(sorted(dropped.items()))
    counts = {"solutions": len(self._rows), "kept": kept, "dropped": reasons}
    files.write_json(self._folder / "summary.json", {**counts, "settings": self._settings})
    text = f"{kept} of {len(self._rows)} solutions gave a prefix, and {self._folder} has them all."
    text += f" Dropped: {', '.join(f'{n} for {why}' for why, n in reasons.items()) or 'none'}."
    if not kept and len(self._rows) >= _TELLING:
      raise UserError(
        f"{text} Choose another weak.model, raise rollout.max_new_tokens, or change "
        "outer_prefix.step_end or outer_prefix.final_answer."
      )
    if hosts.is_first():
      print(text)


@sharing.by_first
def _read(folder: Path) -> dict[str, tuple[str, str | None]]:
  rows = {}
  for path in sorted(folder.glob("part-*.jsonl")):
    try:
      for row in map(json.loads, path.read_bytes().splitlines()):
        if row["dropped"] != FAILED or row["key"] not in rows:  # A retry may sort before it.
          rows[row["key"]] = row["prefix"], row["dropped"]
    except (OSError, ValueError, KeyError, TypeError) as error:
      raise UserError(f"Cannot read {path} ({error!r}). Delete it to build it anew.") from None
  return rows
