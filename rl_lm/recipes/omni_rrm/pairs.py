"""Runs the synthesis a part at a time, and keeps its pairs in the workdir."""

import collections
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import logging

from rl_lm.checkpoints import files
from rl_lm.config import flatten, options_of
from rl_lm.data.media import media_fields
from rl_lm.errors import UserError
from rl_lm.recipes.omni_rrm.record import Record
from rl_lm.recipes.omni_rrm.rows import RESPONSES, RubricPair, question_of
from rl_lm.recipes.omni_rrm.synthesis import TEACHERS, WRITERS, Draft, Synthesis
from rl_lm.recipes.parts import check_unchanged, in_parts, write_rows
from rl_lm.recipes.teachers import identity_keys
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.types import Example, Medium

FOLDER = "synthetic_pairs"
_MODEL_KEYS = identity_keys(*WRITERS, *TEACHERS)


def synthetic_pairs(
  job: Job, synthesis: Synthesis, pairs: RubricPair, asked: dict[str, Sequence[Example]]
) -> list[list[Example]]:
  """Returns the pairs of each split, and writes them. Saved parts need no model."""
  config, folder, sets = job.config, job.workdir.path / FOLDER, []
  keys = {key: x for key, x in flatten(config) if key in _MODEL_KEYS}
  settings = [keys, {k: x for k, x in vars(synthesis).items() if k != "model"}]
  items = {
    split: [_item(q, [config.seed, Stream.SYNTHESIS, number, place]) for place, q in enumerate(own)]
    for number, (split, own) in enumerate(asked.items())
  }
  for questions in asked.values():
    synthesis.check(questions)
  trained = {medium.digest for question in asked["train"] for medium in question.media}
  if seen := [m.name for q in asked["test"] for m in q.media if m.digest in trained]:
    logging.warning("%d held-out media, such as %s, are also trained on.", len(seen), seen[0])
  inputs = {"the questions": fingerprint(items)[:12], "omni_rrm's options": settings[1]}
  final = job.workdir.has_checkpoint
  check_unchanged(folder / "inputs.json", keys | inputs | options_of(config, "rubric_pair"), final)

  def work(questions: Sequence[Example], some: Sequence[dict[str, Any]]) -> list[Draft]:
    return synthesis([questions[item["seed"][-1]] for item in some], [i["seed"] for i in some])

  for split, questions in asked.items():
    ask = functools.partial(work, questions)
    drafts = in_parts(folder, "a model", settings, items[split], ask, final) if questions else []
    kept = [(q, d) for q, d in zip(questions, drafts, strict=True) if "dropped" not in d]
    rows = [pairs.labelled(_row(question, draft)) for question, draft in kept]
    sets.append(
      [
        Example(f"{FOLDER}/{split}.jsonl:{line}", row["prompt"], row["answer"], row, q.media)
        for line, (row, (q, _)) in enumerate(zip(rows, kept, strict=True), 1)
      ]
    )
    if questions:
      write_rows(folder / f"{split}.jsonl", (_saved(job, folder, e) for e in sets[-1]))
      files.write_json(folder / f"{split}_summary.json", summary := _summary(drafts, rows))
      if not rows:
        raise UserError(
          f"The teachers agreed on no {split} pair: {summary}. {folder / 'parts'} has their texts. "
          "Name stronger ones, or for small ones set omni_rrm.asking=ratings."
        )
  return sets


def _item(question: Example, seed: list[int]) -> dict[str, Any]:
  """All that a question's pair depends on."""
  given = [question.prompt, question.answer, *(repr(question.fields.get(r)) for r in RESPONSES)]
  return {"given": given, "media": [medium.digest for medium in question.media], "seed": seed}


def _row(question: Example, draft: Draft) -> dict[str, Any]:
  record = Record.parse(draft["teacher"])
  own = {name: draft[name] for name in (*RESPONSES, "strong")}
  return {"question": question_of(question), **own, "record": record and record.written()}


def _saved(job: Job, folder: Path, pair: Example) -> dict[str, Any]:
  """Returns a row that `data.train` and `data.eval` can read."""

  def path_of(medium: Medium) -> str:
    if medium.content:
      files.write_bytes(folder / "media" / medium.digest, medium.content)
    return f"media/{medium.digest}" if medium.content else medium.name

  row = {name: pair.fields[name] for name in ("question", *RESPONSES, "record")}
  for kind, name in media_fields(job.config).items():
    row[name] = [path_of(medium) for medium in pair.media if medium.kind == kind]
  return row


def _summary(drafts: Sequence[Draft], rows: Sequence[dict[str, Any]]) -> dict[str, float]:
  fates = collections.Counter(draft.get("dropped", "kept") for draft in drafts)
  summary: dict[str, float] = {"questions": len(drafts), "kept": 0, **fates}
  if rows:
    summary["hard"] = sum(row["level"] == "hard" for row in rows)
    summary["strong_wins"] = statistics.fmean(row["answer"] == row["strong"] for row in rows)
  return summary
