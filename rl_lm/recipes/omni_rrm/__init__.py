"""Omni-RRM: a judge of responses to images, video and sound, which gives its reasons by a rubric.

After arXiv 2602.00846. docs/omni_rrm.md says what is from the paper and what is ours.
"""

import collections
import dataclasses
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import logging

from rl_lm.checkpoints import files
from rl_lm.config import flatten, options_of
from rl_lm.errors import UserError
from rl_lm.media.marks import KINDS
from rl_lm.recipes.omni_rrm.record import Record
from rl_lm.recipes.omni_rrm.rows import RESPONSES, RubricPair, as_question
from rl_lm.recipes.omni_rrm.synthesis import TEACHERS, WRITERS, Draft, Synthesis
from rl_lm.recipes.parts import check_unchanged, in_parts, write_rows
from rl_lm.recipes.rlvr import rlvr
from rl_lm.rewards.judges import make_judge
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.types import Example, Medium

FOLDER = "synthetic_pairs"
_SET = "synthetic"
_MODEL_KEYS = tuple(f"{r}.{k}" for r in WRITERS + TEACHERS for k in ("model", "factory", "dtype"))


def omni_rrm(
  job: Job,
  *,
  questions: str = "",
  held_out_questions: str = "",
  asking: str = "record",
  text_only: str = "",
  temperature: float = 0.7,
  response_tokens: int = 256,
  record_tokens: int = 512,
  hard_only: bool = True,
) -> dict[str, Any]:
  """Makes labelled pairs, teaches the judge their records, and trains it by GRPO on the hard ones.

  Args:
    job: Any pairs of `data.train` join the synthetic ones.
    questions: Files of prompts with media. A row may bring `response_a` and `response_b`.
    held_out_questions: Likewise, for the evaluation set `synthetic`.
    asking: Whether a teacher writes the `record`, or gives `ratings` from which one is made.
    text_only: The roles that get no media, with commas. All but `weak` are told the row's answer.
    temperature: That of `strong` and `weak`.
    response_tokens: The most that those may write.
    record_tokens: The most that a teacher may.
    hard_only: Whether RL leaves out the easy pairs.
  """
  config = job.config
  if config.data.row_function != "rubric_pair":
    raise UserError("The recipe omni_rrm needs data.row_function=rubric_pair.")
  if not (questions or job.examples):
    raise UserError("Name --config.omni_rrm.questions=FILE, or labelled pairs in data.train.")
  if held_out_questions and job.test and _SET in job.test.sets:
    raise UserError(f"data.eval names a set {_SET}, as the held-out pairs are. Rename it.")
  pairs, models = RubricPair(**options_of(config, "rubric_pair")), {}

  def model(role: str) -> Any:
    if role not in models:
      models[role] = make_judge(section=role, **options_of(config, role))
    return models[role]

  blind = [role.strip() for role in text_only.split(",") if role.strip()]
  limits = temperature, response_tokens, record_tokens
  synthesis = Synthesis(model, asking, blind, *limits, pairs.reasoning_first)
  asked = {"train": _read(job, questions, "train"), "test": _read(job, held_out_questions, "test")}
  train, test = _synthetic(job, synthesis, pairs, asked)
  for used in models.values():
    getattr(used, "unload", lambda: None)()  # Training needs the room.

  train = [*job.examples, *job.fitting("the synthetic pairs", train)]
  shown = [*job.demonstrations] if config.supervised.data else train
  shown = [dataclasses.replace(e, answer=e.fields["record"]) for e in shown if e.fields["record"]]
  if config.supervised.steps and not shown:
    raise UserError("No pair has a `record` to learn. Give some, or set supervised.steps=0.")
  if not (hard := [e for e in train if not (hard_only and e.fields["level"] == "easy")]):
    raise UserError(
      f"None of the {len(train)} pairs is hard. Raise rubric_pair.hard_margin, or set "
      "omni_rrm.hard_only=False."
    )
  tester = job.test_with({_SET: test[: config.eval.max_examples or None]} if test else {})
  made = dict(examples=hard, demonstrations=shown, test=tester, method=job.method_on(hard))
  return rlvr(dataclasses.replace(job, **made))


vars(omni_rrm).update(makes_examples=True, keeps_media=True)


def _read(job: Job, source: str, split: str) -> Sequence[Example]:
  """Every file is decoded now, so that a damaged one costs no teacher's time."""
  return job.fitting(source, job.read_prompts(source, split)) if source else []


def _synthetic(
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
  check_unchanged(job.workdir, folder, keys | inputs | options_of(config, "rubric_pair"))

  def work(questions: Sequence[Example], some: Sequence[dict[str, Any]]) -> list[Draft]:
    return synthesis([questions[item["seed"][-1]] for item in some], [i["seed"] for i in some])

  for split, questions in asked.items():
    ask, final = functools.partial(work, questions), job.workdir.has_checkpoint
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
  return {"question": as_question(question.prompt), **own, "record": record and record.written()}


def _saved(job: Job, folder: Path, pair: Example) -> dict[str, Any]:
  """Returns a row that `data.train` and `data.eval` can read."""

  def path_of(medium: Medium) -> str:
    if medium.content:
      files.write_bytes(folder / "media" / medium.digest, medium.content)
    return f"media/{medium.digest}" if medium.content else medium.name

  row = {name: pair.fields[name] for name in ("question", *RESPONSES, "record")}
  for kind in KINDS:
    if name := job.config.data[f"{kind}_field"]:
      row[name] = [path_of(medium) for medium in pair.media if medium.kind == kind]
  return row


def _summary(drafts: Sequence[Draft], rows: Sequence[dict[str, Any]]) -> dict[str, float]:
  fates = collections.Counter(draft.get("dropped", "kept") for draft in drafts)
  summary: dict[str, float] = {"questions": len(drafts), "kept": 0, **fates}
  if rows:
    summary["hard"] = sum(row["level"] == "hard" for row in rows)
    summary["strong_wins"] = statistics.fmean(row["answer"] == row["strong"] for row in rows)
  return summary
