"""The searched dialogues as the warm start's episodes.

They are saved a part at a time, under a name that sums up what they depend on. So a stopped run
goes on where it was, and one with other settings never takes the old ones for its own.
"""

import dataclasses
import json
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from rl_lm import hosts
from rl_lm.checkpoints import files
from rl_lm.config import flatten, options_of
from rl_lm.errors import UserError
from rl_lm.recipes.promed.models import check_ready, identity
from rl_lm.recipes.promed.search import Record, Search, SearchOptions
from rl_lm.recipes.promed.weights import WeighFacts
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rollout.conversation import Budget, demonstration
from rl_lm.rollout.seeds import Stream
from rl_lm.training.job import Job
from rl_lm.training.progress import progress_bar
from rl_lm.types import Episode, Example, Messages

_PART_SIZE = 32
_MODELS = ("teacher", "patient", "fact_checker", "valuer")
# The config keys that shape the dialogues, beside those that shape any warm start.
KEYS = (
  *("promed.", "dialogue.", "consultation.", "weigh_facts."),
  *(f"information_gain.{x}" for x in ("summary_tokens", "threshold", "encoder", "similarity")),
  *(f"rollout.max_{name}" for name in ("turns", "new_tokens", "observation_tokens")),
  *(f"{section}.{name}" for section in _MODELS for name in ("model", "factory", "dtype")),
)


@dataclasses.dataclass(frozen=True)
class _Replay:
  """An environment that gives the replies of a finished dialogue again."""

  messages: Messages

  def turns_of(self, text: str) -> list[str]:
    return [message["content"] for message in self.messages[::2]]

  def __call__(self, example: Example, turns: Sequence[str]) -> Messages:
    return [self.messages[2 * len(turns) - 1]]


def with_searched_dialogues(job: Job, options: SearchOptions) -> Job:
  """Returns the job whose demonstrations are each case's best dialogue with the right answer."""
  budget = Budget(max_observation_tokens=job.config.rollout.max_observation_tokens)
  order = np.random.default_rng((job.run.seed, Stream.DIALOGUES)).permutation(
    len(job.demonstrations)
  )
  drawn = [job.demonstrations[place] for place in order[: options.cases].tolist()]
  records = list(_records(job, drawn, options))

  def demonstrate(example: Example) -> Episode:
    return demonstration(example, job.encode, _Replay(example.fields["messages"]), budget)

  solved = [
    dataclasses.replace(example, fields=record)
    for example, record in zip(drawn, records, strict=True)
    if "messages" in record
  ]
  kept = [e for e in solved if len(demonstrate(e).tokens) <= job.config.rollout.max_new_tokens]
  _report(job, records, len(solved), kept)
  return dataclasses.replace(job, demonstrations=kept, demonstrate=demonstrate)


def _records(job: Job, examples: Sequence[Example], options: SearchOptions) -> Iterator[Record]:
  config, search = job.config, Search(job.config, job.encode, job.environment, options)
  facts = WeighFacts(None, config=config, workdir=job.workdir, **options_of(config, "weigh_facts"))
  hosts.on_each(lambda: check_ready(search.teacher))
  own = {k: x for k, x in flatten(config) if k.startswith(KEYS) and k != "promed.cases"}
  settings = [own, config.seed, [identity(config, section) for section in _MODELS]]

  def search_part(start: int, some: Sequence[Example]) -> list[Record]:
    weighed, places = facts.weighed(some), range(hosts.index(), len(some), hosts.count())
    shares = hosts.on_each(
      lambda: search([weighed[i] for i in places], [start + i for i in places])
    )
    return [shares[i % len(shares)][i // len(shares)] for i in range(len(some))]

  with progress_bar("search", len(examples)) as bar:
    for start in range(0, len(examples), _PART_SIZE):
      some = examples[start : start + _PART_SIZE]
      name = fingerprint([settings, repr(some), job.encode.worded(some[0].prompt)])[:16]
      path = job.workdir.path / "search" / "parts" / f"{start // _PART_SIZE}-{name}.json"
      if not files.exists(path):
        hosts.check_stop()
        _check_few_failed(records := search_part(start, some))
        files.write_json(path, {"cases": records})
      yield from files.read_json(path)["cases"]
      bar.update(len(some))
  if hasattr(search.teacher, "unload"):
    search.teacher.unload()


def _check_few_failed(records: Sequence[Record]) -> None:
  """Most fail in an outage. Their part is then not saved, so the next run searches it again."""
  failed = [record for record in records if record["failures"] and "messages" not in record]
  if 2 * len(failed) > len(records):
    raise UserError(
      f"The search failed on {len(failed)} cases, first on {failed[0]['example']}: "
      f"{failed[0]['cause']}\nMend that, and the same command goes on."
    )


def _report(job: Job, records: Sequence[Record], solved: int, kept: Sequence[Example]) -> None:
  folder = job.workdir.path / "search"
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
  counts = {name: sum(record[name] for record in records) for name in ("leaves", "failures")}
  counts |= {"cases": len(records), "solved": solved, "kept": len(kept)}
  files.write_json(folder / "summary.json", counts | {"questions": questions, "gain": gain})
  lines = (json.dumps({"prompt": example.prompt, **example.fields}) + "\n" for example in kept)
  files.write_bytes(folder / "dialogues.jsonl", "".join(lines).encode())
  if hosts.is_first():
    print(f"{text}. The kept dialogues have {questions:.1f} questions and a gain of {gain:.2f}.")
