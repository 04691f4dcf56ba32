"""The traces of the warm start: the user's own, or a teacher's, which the workdir keeps.

The teacher's are saved a part at a time, under a name that sums up what they depend on. So a
stopped run goes on where it was, and one with another teacher never takes the old ones for its own.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.checkpoints import files
from rl_lm.config import flatten
from rl_lm.errors import UserError
from rl_lm.recipes.parts import (
  check_unchanged,
  draw,
  parts_of,
  read_or_make,
  read_traces,
  write_rows,
)
from rl_lm.recipes.stc.f1 import count_verdicts, f1_figures
from rl_lm.recipes.stc.markup import Markup
from rl_lm.recipes.stc.writer import FAILED, Record, TraceWriter
from rl_lm.recipes.teachers import identity_keys
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.types import Example

PART_SIZE = 32
_ROWS_THAT_SHOW_CRITIQUES = 100
# The workdir's guards let these change during the supervised stage, which they shape here.
_OWN_KEYS = ("stc.", "markup.", *identity_keys("teacher"))
_CORE_KEYS = (
  *("seed", "model.name", "model.dtype", "model.scratch.", "supervised.target_field"),
  *("data.chat", "data.system_prompt", "data.instruction", "data.answer_field", "eval.correct_at"),
  *("rollout.max_new_tokens", "rollout.stop_strings", "rollout.dtype"),
  *("reward.name", "reward.checker", "reward.answer_format"),
)
_NOT_OF_A_PART = ("stc.problems", "stc.compact_share", "markup.compact_flag")


def critiqued_traces(
  job: Job, writer: TraceWriter, problems: int, fixed: bool
) -> Sequence[Example]:
  """Returns examples whose answers are traces. They are `fixed` once training has begun."""
  folder, markup, given = job.workdir.path / "critiques", Markup.of(job.config), job.demonstrations
  check_unchanged(folder / "settings.json", _settings(job.config, _OWN_KEYS), fixed)
  first = itertools.islice(given, _ROWS_THAT_SHOW_CRITIQUES)
  if any(step.verdict is not None for e in first for step in markup.steps(e.answer or "")):
    _check_traces(given, markup)
    return given
  if not fixed:
    drawn = draw(given, problems, job.run.seed, Stream.CRITIQUES)
    _save(folder, list(_records(folder / "parts", drawn, writer, job.config)))
    writer.make_room()
  return read_traces(folder / "traces.jsonl", "the warm start")


def with_compact(
  traces: Sequence[Example], markup: Markup, share: float, seed: int
) -> list[Example]:
  """Adds a flagged copy without critiques of a `share` of the traces that have no wrong step."""
  tosses = np.random.default_rng((seed, Stream.CRITIQUES, 0, 1)).random(len(traces)) < share
  return [
    *traces,
    *(
      dataclasses.replace(markup.compact(example), answer=markup.reasoning(example.answer or ""))
      for example in itertools.compress(traces, tosses)
      if all(step.verdict for step in markup.steps(example.answer or ""))
    ),
  ]


def _settings(config: ConfigDict, keys: tuple[str, ...]) -> dict[str, Any]:
  return {key: value for key, value in flatten(config) if key.startswith(keys)}


def _check_traces(traces: Sequence[Example], markup: Markup) -> None:
  for example in traces:
    for number, step in enumerate(markup.steps(example.answer or ""), 1):
      if step.verdict is None:
        raise UserError(
          f"{example.id}: step {number} of the trace has no well-formed critique. If some traces "
          f"have critiques, every step needs one: {markup.write(['STEP'], [('WHY', 1)])!r}."
        )


def _records(
  folder: Path, examples: Sequence[Example], writer: TraceWriter, config: ConfigDict
) -> Iterator[Record]:
  settings = _settings(config, _OWN_KEYS + _CORE_KEYS)
  settings = {key: value for key, value in settings.items() if key not in _NOT_OF_A_PART}
  for number, some in parts_of("critiques", examples, PART_SIZE):
    path = folder / f"{number}-{fingerprint([settings, repr(some)])[:16]}.json"
    yield from read_or_make(path, _written, writer, some, number)["solutions"]


def _written(writer: TraceWriter, examples: Sequence[Example], part: int) -> Record:
  """Most fail in an outage. Their part is then not saved, so the next run asks for it again."""
  records = writer(examples, part)
  failed = [record for record in records if record["dropped"] == FAILED]
  if len(failed) > sum("trace" in record for record in records):
    raise UserError(
      f"The teacher or the reward failed on {len(failed)} solutions, first on "
      f"{failed[0]['example']}: {failed[0]['cause']}\nMend that, and the same command goes on."
    )
  return {"solutions": records}


def _save(folder: Path, records: Sequence[Record]) -> None:
  kept = [record for record in records if not record["dropped"]]
  right = sum(record["right"] for record in kept)
  dropped = collections.Counter(record["dropped"] for record in records if record["dropped"])
  counts = {"solutions": len(records), "right": right, "wrong": len(kept) - right}
  counts["with_hindsight"] = sum(record["hindsight"] for record in kept)
  judged = [zip(r["known"], r["first_verdicts"], strict=True) for r in records if "trace" in r]
  teacher = f1_figures("step", *count_verdicts(itertools.chain(*judged)))
  summary = {**counts, "dropped": dict(dropped), "teacher": teacher}
  files.write_json(folder / "summary.json", summary)
  text = (
    f"Of {len(records)} solutions, {right} right and {len(kept) - right} wrong ones were kept, "
    f"{counts['with_hindsight']} of them with hindsight. "
    f"Dropped: {', '.join(f'{n} as {why}' for why, n in dropped.items()) or 'none'}."
  )
  advice = (
    f"See {folder / 'parts'}. Choose a stronger teacher.model, or raise stc.problems, stc.attempts "
    "or rollout.max_new_tokens."
  )
  if not kept:
    raise UserError(f"{text} {advice}")
  columns = "example", "prompt", "author", "right", "trace"
  write_rows(folder / "traces.jsonl", ({name: record[name] for name in columns} for record in kept))
  if hosts.is_first():
    scores = (f"{name} {x:.2f}" for name, x in teacher.items() if x is not None)
    print(text, f"Where the verdict is known, the teacher had {', '.join(scores)}.")
    if not 0.1 <= right / len(kept) <= 0.9:
      logging.warning("Nearly every last verdict that the critic sees is the same. %s", advice)
