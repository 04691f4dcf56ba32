"""The teacher's traces, which the workdir keeps, and the weighted loss that teaches them.

They are saved a part at a time, under a name that sums up what they depend on. So a stopped run
goes on where it was, and one with another teacher never takes the old ones for its own.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rl_lm import hosts
from rl_lm.checkpoints import files
from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.objectives.segments import tally, weighted_total
from rl_lm.recipes.gr2 import responses
from rl_lm.recipes.gr2.lists import RankedLists
from rl_lm.recipes.gr2.teacher import FAILED, Answer, Question, Teacher, with_citations
from rl_lm.recipes.parts import parts_of, read_or_make, write_rows
from rl_lm.recipes.teachers import IDENTITY, unload
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rollout.conversation import demonstration
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.types import Batch, Episode, Example, Objective, Tally, TokenStats

FOLDER, PART_SIZE = "traces", 32
_TITLE_CHARACTERS = 200


def write_traces(
  job: Job,
  teacher: Teacher,
  lists: RankedLists,
  ids: Sequence[str],
  examples: Sequence[Example],
  targeted_share: float,
) -> None:
  """Saves a trace for each of `examples` on which the teacher ends by choosing the target."""
  folder, seed = job.workdir.path / FOLDER, (job.run.seed, Stream.TRACES)
  told = np.random.default_rng((*seed, 1)).random(len(examples)) < targeted_share
  questions = [
    Question(*_titles(lists, e), e.fields["incoming_rank"], bool(told[n]), (*seed, 2, n))
    for n, e in enumerate(examples)
  ]
  answers = list(_answers(job, teacher, questions, folder / "parts"))
  unload(teacher.judge)
  records = [
    _record(job, example, answer, _labels(lists, example, ids)) | {"targeted": question.told}
    for example, question, answer in zip(examples, questions, answers, strict=True)
  ]
  _save(folder, records)


def check_traces(examples: Sequence[Example]) -> None:
  """Refuses the user's own traces, unless the reward would find each well formed."""
  for example in examples:
    count, text = len(example.fields["candidates"]), example.answer or ""
    reason_first = text.find('"reason"') < text.rfind(responses.RANKING)
    if not (reason_first and responses.read(text, count).well_formed):
      raise UserError(
        f"{example.id}: the trace must give a reason, then rank the {count} candidates, as in "
        f"{responses.written('WHY', list(range(count, 0, -1)))}, but is {example.answer!r:.80}."
      )


def weighted_demonstration(example: Example, encode: PromptEncoder) -> Episode:
  """Adds the column `in_reason`, which is true until the key of the ranking."""
  episode = demonstration(example, encode)
  text, spans = encode.tokenizer.decode_with_spans(episode.tokens.tolist())
  return episode.with_columns(in_reason=spans[:, 1] <= text.rfind(responses.RANKING))


def trace_objective(*, reason_weight: float) -> Objective:
  """Returns -(reason_weight * the rationale's log-probs + the ranking's), over all the tokens."""

  def loss(
    stats: TokenStats, batch: Batch, coefficients: Mapping[str, jax.Array]
  ) -> tuple[jax.Array, Mapping[str, Tally]]:
    nll, in_reason = -stats.logprob, batch.columns["in_reason"]
    return weighted_total(nll * (1 + (reason_weight - 1) * in_reason), batch), {
      "nll/reason": tally(nll, batch.mask & in_reason),
      "nll/ranking": tally(nll, batch.mask & ~in_reason),
    }

  return Objective(loss, needs_old=False)


def _titles(lists: RankedLists, example: Example) -> tuple[list[str], list[str]]:
  history, candidates = (
    [lists.catalog.items[place].title[:_TITLE_CHARACTERS] for place in places]
    for places in lists.shown(example.fields)
  )
  return history, candidates


def _labels(lists: RankedLists, example: Example, ids: Sequence[str]) -> dict[str, str]:
  shown = zip("HC", lists.shown(example.fields), strict=True)
  return {f"[{x}{n}]": ids[place] for x, places in shown for n, place in enumerate(places, 1)}


def _answers(
  job: Job, teacher: Teacher, questions: Sequence[Question], folder: Path
) -> Iterator[Answer]:
  section = options_of(job.config, "teacher")
  settings = [section.get(name) for name in IDENTITY]
  settings += [getattr(teacher, field.name) for field in dataclasses.fields(teacher)[1:]]
  for number, some in parts_of("traces", questions, PART_SIZE):
    path = folder / f"{number}-{fingerprint([settings, some])[:16]}.json"
    yield from (Answer(*answer) for answer in read_or_make(path, _asked, teacher, some)["answers"])


def _asked(teacher: Teacher, questions: Sequence[Question]) -> dict[str, Any]:
  """Most fail in an outage. Their part is then not saved, so the next run asks for it again."""
  answers = hosts.on_first(lambda: teacher(questions))
  if 2 * len(causes := [a.cause for a in answers if a.dropped == FAILED]) > len(questions):
    raise UserError(
      f"The teacher failed on {len(causes)} of {len(questions)} lists: {causes[0]}\nMend that, "
      "and the same command goes on."
    )
  return {"answers": answers}


def _record(job: Job, example: Example, answer: Answer, ids: Mapping[str, str]) -> dict[str, Any]:
  record = {"example": example.id, "tries": answer.tries, "dropped": answer.dropped}
  if answer.dropped:
    return record
  reason = with_citations(answer.reason, ids)
  trace = responses.written(reason, answer.order)
  if len(job.encode.response(example, trace)) > job.config.rollout.max_new_tokens:
    return record | {"dropped": "too_long"}
  cites = any(label in answer.reason for label in ids)
  return record | {"cites_ids": cites, "prompt": example.prompt, "trace": trace}


def _save(folder: Path, records: Sequence[Mapping[str, Any]]) -> None:
  kept = [record for record in records if not record["dropped"]]
  reasons = collections.Counter(record["dropped"] for record in records if record["dropped"])
  summary = {
    "lists": len(records),
    "tries": sum(record["tries"] for record in records),
    "targeted": sum(record["targeted"] for record in kept),
    "rejection_sampled": sum(not record["targeted"] for record in kept),
    "citing_ids": sum(record["cites_ids"] for record in kept),
    "dropped": dict(reasons),
  }
  files.write_json(folder / "summary.json", summary)
  dropped = ", ".join(f"{count} as {why}" for why, count in reasons.items())
  text = f"{len(kept)} of {len(records)} lists got a trace. Dropped: {dropped or 'none'}."
  if not kept:
    raise UserError(
      f"{text} Choose a stronger teacher.model, or raise gr2.targeted_share, gr2.tries or "
      "rollout.max_new_tokens."
    )
  write_rows(folder / "traces.jsonl", kept)
  if hosts.is_first():
    print(text)
