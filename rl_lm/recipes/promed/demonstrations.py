"""The searched dialogues as the warm start's episodes.

They are saved a part at a time, under a name that sums up what they depend on. So a stopped run
goes on where it was, and one with other settings never takes the old ones for its own.
"""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence

from absl import logging

from rl_lm import hosts
from rl_lm.checkpoints import files
from rl_lm.config import flatten, options_of
from rl_lm.errors import UserError
from rl_lm.recipes.parts import draw, parts_of, read_or_make, shared_out, write_rows
from rl_lm.recipes.promed.models import identity
from rl_lm.recipes.promed.search import Record, Search, SearchOptions, replayed
from rl_lm.recipes.promed.weights import WeighFacts
from rl_lm.recipes.teachers import check_ready, identity_keys, unload
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.types import Episode, Example

_PART_SIZE = 32
_MOST_FAILED = 0.1
_MODELS = ("teacher", "patient", "fact_checker", "valuer")
# The config keys that shape the dialogues, beside those that shape any warm start.
KEYS = (
  *("promed.", "dialogue.", "consultation.", "weigh_facts."),
  *(f"information_gain.{x}" for x in ("summary_tokens", "threshold", "encoder", "similarity")),
  *(f"rollout.max_{name}" for name in ("turns", "new_tokens", "observation_tokens")),
  *identity_keys(*_MODELS),
)


def with_searched_dialogues(job: Job, options: SearchOptions) -> Job:
  """Returns the job whose demonstrations are each case's best dialogue with the right answer."""
  drawn = draw(job.demonstrations, options.cases, job.run.seed, Stream.DIALOGUES)
  records = list(_records(job, drawn, options))

  def demonstrate(example: Example) -> Episode:
    return replayed(example, example.fields["messages"], job.encode, job.config)

  kept = [
    dataclasses.replace(example, fields=record)
    for example, record in zip(drawn, records, strict=True)
    if "messages" in record
  ]
  _report(job, records, kept)
  return dataclasses.replace(job, demonstrations=kept, demonstrate=demonstrate)


def _records(job: Job, examples: Sequence[Example], options: SearchOptions) -> Iterator[Record]:
  config, search = job.config, Search(job.config, job.encode, job.environment, options)
  facts = WeighFacts(None, config=config, workdir=job.workdir, **options_of(config, "weigh_facts"))
  hosts.on_each(lambda: check_ready(search.teacher))
  own = {k: x for k, x in flatten(config) if k.startswith(KEYS) and k != "promed.cases"}
  settings = [own, config.seed, [identity(config, section) for section in _MODELS]]

  def search_part(start: int, some: Sequence[Example]) -> Record:
    weighed = facts.weighed(some)
    records = shared_out(
      range(len(some)), lambda own: search([weighed[i] for i in own], [start + i for i in own])
    )
    _check_few_failed(records)
    return {"cases": records}

  for number, some in parts_of("search", examples, _PART_SIZE):
    name = fingerprint([settings, repr(some), job.encode.worded(some[0].prompt)])[:16]
    path = job.workdir.path / "search" / "parts" / f"{number}-{name}.json"
    yield from read_or_make(path, search_part, number * _PART_SIZE, some)["cases"]
  unload(search.teacher)


def _check_few_failed(records: Sequence[Record]) -> None:
  """An outage would leave only the paths that ask nothing, so such a part is not saved."""
  failures, leaves = (sum(record[name] for record in records) for name in ("failures", "leaves"))
  if failures > _MOST_FAILED * leaves:
    first = next(record for record in records if record["failures"])
    raise UserError(
      f"{failures} of the search's {leaves} paths failed, first on {first['example']}: "
      f"{first['cause']}\nMend that, and the same command goes on."
    )


def _report(job: Job, records: Sequence[Record], kept: Sequence[Example]) -> None:
  folder = job.workdir.path / "search"
  counts = {name: sum(x[name] for x in records) for name in ("solved", "leaves", "failures")}
  solved = counts["solved"]
  text = f"The search reached the right answer in {solved} of {len(records)} cases"
  if solved > len(kept):
    text += f", of which {solved - len(kept)} are longer than rollout.max_new_tokens"
  if not kept:
    raise UserError(
      f"{text}, which leaves no warm start. Choose a stronger teacher.model, or raise "
      "promed.cases, promed.iterations or that limit."
    )
  questions = statistics.fmean(len(example.fields["messages"]) // 2 for example in kept)
  gain = statistics.fmean(example.fields["gain"] for example in kept)
  counts |= {"cases": len(records), "kept": len(kept)}
  files.write_json(folder / "summary.json", counts | {"questions": questions, "gain": gain})
  write_rows(folder / "dialogues.jsonl", ({"prompt": e.prompt, **e.fields} for e in kept))
  if hosts.is_first():
    print(
      f"{text}, and {counts['failures']} paths failed. The kept dialogues have {questions:.1f} "
      f"questions and a gain of {gain:.2f}."
    )
    if questions < 0.5 and job.config.rollout.max_turns > 1:
      logging.warning("The warm start will teach answering at once. Try a stronger teacher.model.")
