"""Has a judge label pairs of responses, and keeps the labels in the workdir.

They are saved a part at a time, under a name that sums up all that they depend on. So a run resumes
where it stopped, and one with another judge or rubric never takes the old labels for its own.
"""

import dataclasses
import functools
import json
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import logging

from rl_lm import hosts
from rl_lm.checkpoints import files
from rl_lm.config import flatten
from rl_lm.data.values import as_messages
from rl_lm.errors import UserError
from rl_lm.recipes.parts import shared_out, write_rows
from rl_lm.recipes.teachers import identity_keys, unload
from rl_lm.rewards.judged import JudgeReward, Preference
from rl_lm.rewards.judges import Failure
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rewards.reward_model import STAGE
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling import SamplingParams
from rl_lm.training.job import Job
from rl_lm.training.progress import progress_bar
from rl_lm.types import Example

_FOLDER = "judge_labels"
_PART = 64
_JUDGE_KEYS = (*identity_keys("judge"), "judge.rubric")
_POLICY_KEYS = (
  *("seed", "model.name", "model.dtype", "model.scratch.", "model.lora.", "supervised."),
  *("data.chat", "data.system_prompt", "data.instruction", "rollout.temperature", "rollout.dtype"),
  *("rollout.max_new_tokens", "rollout.stop_strings", "rollout.ignore_eos"),
)

# A pair's `responses`, with the judge's `preference` or an `error`. Equal responses have neither.
_Record = dict[str, Any]


class _Part(NamedTuple):
  number: int
  examples: Sequence[Example]
  path: Path


class Labeller:
  """Labels the two `columns` of examples, or with none, two samples of the policy for each."""

  def __init__(
    self, job: Job, make_judge: Callable[[], JudgeReward], columns: Sequence[str]
  ) -> None:
    self._job, self._make_judge, self._columns = job, make_judge, columns
    # Once the reward model has a checkpoint, its pairs must stay as they are.
    self._may_mend = not job.workdir.store.steps(STAGE)
    self._folder = job.workdir.path / _FOLDER
    keys = _JUDGE_KEYS + (() if columns else _POLICY_KEYS)
    self._settings = {key: value for key, value in flatten(job.config) if key.startswith(keys)}

  @functools.cached_property
  def _judge(self) -> JudgeReward:
    """A run that has all its labels needs neither the judge's key nor its files."""
    return self._make_judge()

  def fitting(self, examples: Sequence[Example]) -> list[Example]:
    """Drops the examples whose given responses are longer than the policy's own may be."""
    limit, encode = self._job.config.rollout.max_new_tokens, self._job.encode
    kept = [
      e
      for e in examples
      if all(len(encode.response(e, _response(e, column))) <= limit for column in self._columns)
    ]
    cause = f"a response is longer than {limit} tokens (rollout.max_new_tokens)."
    if examples and not kept:
      raise UserError(f"In each of the {len(examples)} pairs to label, {cause} Raise that.")
    if (dropped := len(examples) - len(kept)) and hosts.is_first():
      logging.warning("Dropped %d of the %d pairs to label: %s", dropped, len(examples), cause)
    return kept

  def check_ready(self, sets: Mapping[str, Sequence[Example]]) -> None:
    """Checks the examples' columns, and that the judge answers if any labels are still due."""
    parts = [part for name, examples in sets.items() for part in self._parts(name, examples)]
    if any(map(self._is_due, parts)):
      hosts.on_each(self._judge.check_ready)

  def labelled(self, name: str, examples: Sequence[Example]) -> list[Example]:
    """Returns the pairs that have a label, and writes them as `NAME.jsonl`."""
    records: list[_Record] = []
    with progress_bar(f"labelling {name}", len(examples)) as bar:
      for part in self._parts(name, examples):
        if self._is_due(part):
          hosts.check_stop()
          files.write_json(part.path, {"pairs": self._label(name, part)})
        records += files.read_json(part.path)["pairs"]
        bar.update(len(part.examples))
    if "_judge" in vars(self):
      unload(self._judge.judge)
    pairs = [_pair(e, r) for e, r in zip(examples, records, strict=True) if "preference" in r]
    write_rows(self._folder / f"{name}.jsonl", ({"prompt": p.prompt, **p.fields} for p in pairs))
    files.write_json(self._folder / f"{name}_summary.json", summary := _summary(records))
    if summary["failed"] and hosts.is_first():
      logging.warning("%s They are left out.", _failures(examples, records))
    if name == "train" and not pairs and not summary["failed"]:
      raise UserError(
        f"Each of the {len(examples)} pairs has two equal responses, so there is nothing to label. "
        "If they are sampled, raise rollout.temperature."
      )
    return pairs

  def _parts(self, name: str, examples: Sequence[Example]) -> Iterator[_Part]:
    for number, start in enumerate(range(0, len(examples), _PART)):
      some = examples[start : start + _PART]
      texts = [(e.prompt, [_response(e, column) for column in self._columns]) for e in some]
      digest = fingerprint([self._settings, texts])[:16]
      yield _Part(number, some, self._folder / "parts" / f"{name}-{number}-{digest}.json")

  def _is_due(self, part: _Part) -> bool:
    if not files.exists(part.path):
      return True
    return self._may_mend and any("error" in r for r in files.read_json(part.path)["pairs"])

  def _label(self, name: str, part: _Part) -> list[_Record]:
    """Labels a new part, or asks again for those of a saved part's pairs that failed."""
    records: list[_Record] = (
      files.read_json(part.path)["pairs"]
      if files.exists(part.path)
      else [{"responses": two} for two in self._responses(name, part)]
    )
    responses = [record["responses"] for record in records]
    unequal = [place for place, (first, second) in enumerate(responses) if first != second]
    due = [place for place in unequal if "preference" not in records[place]]
    asked = [(part.examples[i].prompt, responses[i][0], responses[i][1]) for i in due]
    compared = shared_out(asked, lambda own: self._judge.compare(own))
    for place, found in zip(due, compared, strict=True):
      answer = {"error": found.cause} if isinstance(found, Failure) else {"preference": found}
      records[place] = {"responses": responses[place], **answer}
    failed = sum("error" in record for record in records)
    if failed > len(unequal) / 2 and self._job.config.reward.patience:
      raise UserError(
        f"{_failures(part.examples, records)}\nMend that, and the same command goes on. To go on "
        "without those pairs, add --config.reward.patience=0."
      )
    return records

  def _responses(self, name: str, part: _Part) -> list[tuple[str, str]]:
    if self._columns:
      first, second = self._columns
      return [(_response(e, first), _response(e, second)) for e in part.examples]
    job, rollout = self._job, self._job.config.rollout
    sampling = SamplingParams(
      rollout.max_new_tokens,
      rollout.temperature,
      stop_ids=() if rollout.ignore_eos else job.run.tokenizer.stop_ids,
      stop_strings=tuple(rollout.stop_strings),
    )
    collect = GroupCollector(job.encode, sampling, 2, None, stream=Stream.JUDGED_PAIRS)
    # The step is in each seed, and keeps the parts' random numbers apart.
    run = job.run.at_step(2 * part.number + (name != "train"))
    return [(first.text, second.text) for first, second in collect(part.examples, run)]


def _response(example: Example, column: str) -> str:
  value = example.fields.get(column)
  if isinstance(value, bool | int | float) and value == value:  # A bare `true` or `42`, but no NaN.
    value = json.dumps(value)
  elif isinstance(value, list) and (messages := as_messages(value, column)):
    value = messages[-1].get("content")
  if not isinstance(value, str):
    raise UserError(
      f"{example.id} has no response in a column {column!r}, which rlaif.responses names. Its "
      f"columns are: {', '.join(example.fields)}."
    )
  return value


def _pair(example: Example, record: _Record) -> Example:
  p, responses = Preference(*record["preference"]).probability, record["responses"]
  chosen, rejected = responses if p >= 0.5 else responses[::-1]
  fields = {"chosen": chosen, "rejected": rejected, "probability": max(p, 1 - p)}
  return dataclasses.replace(example, fields=fields)


def _summary(records: Sequence[_Record]) -> dict[str, float]:
  found = [Preference(*record["preference"]) for record in records if "preference" in record]
  failed = sum("error" in record for record in records)
  counts = {"labelled": len(found), "failed": failed, "equal": len(records) - len(found) - failed}
  if not found:
    return dict(counts)
  return counts | {
    "mean_probability": statistics.fmean(0.5 + abs(one.probability - 0.5) for one in found),
    "orders_agree": statistics.fmean((a - 0.5) * (b - 0.5) > 0 for a, b in found),
    "first_position": statistics.fmean((a + 1 - b) / 2 for a, b in found),
  }


def _failures(examples: Sequence[Example], records: Sequence[_Record]) -> str:
  failed = [(e.id, r["error"]) for e, r in zip(examples, records, strict=True) if "error" in r]
  where, cause = failed[0]
  return f"The judge failed on {len(failed)} of {len(records)} pairs, first on {where}: {cause}"
