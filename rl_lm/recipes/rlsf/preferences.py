"""Turns the frozen policy's traces into pairs, and keeps the traces in the workdir.

They are saved a part at a time, under a name that sums up all that they depend on. So a run resumes
where it stopped, and never takes the traces of other weights or options for its own.
"""

import dataclasses
import itertools
import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from rl_lm.checkpoints import export, files
from rl_lm.errors import UserError
from rl_lm.recipes.parts import parts_of, write_rows
from rl_lm.recipes.rlsf.decoding import CotDecoding, Trace
from rl_lm.recipes.rlvr import warm_start
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rewards.reward_model import STAGE
from rl_lm.rollout.pairs import SAMPLED_IDS
from rl_lm.training.job import Job
from rl_lm.types import Example, PyTree

# A prompt with its (winner, loser) pairs.
Ranked: TypeAlias = tuple[Example, list[tuple[Trace, Trace]]]

_FOLDER = "self_feedback"
_PART = 64


def ranked_pairs(
  confidences: Sequence[float], min_gap: float, only_extremes: bool = False
) -> list[tuple[int, int]]:
  """Returns the places of each winner and loser whose confidences differ by more than `min_gap`."""
  places = range(len(confidences))
  pairs = [(i, j) for i in places for j in places if confidences[i] - confidences[j] > min_gap]
  if only_extremes and pairs:
    return [max(pairs, key=lambda pair: confidences[pair[0]] - confidences[pair[1]])]
  return pairs


def balanced(ranked: Sequence[Ranked]) -> list[Example]:
  """Returns the pairs as examples, repeated so that every prompt has equally many."""
  most, examples = max(len(pairs) for _, pairs in ranked), []
  for prompt, pairs in ranked:
    own = [_example(prompt, *pair) for pair in pairs]
    examples += [own[place * len(own) // most] for place in range(most)]
  return examples


@dataclasses.dataclass(frozen=True)
class SelfFeedback:
  """Ranks the traces that the job's starting policy writes for `prompts`."""

  job: Job
  prompts: Sequence[Example]
  decoding: CotDecoding
  min_gap: float
  only_extremes: bool

  def ranked(self) -> list[Ranked]:
    """Returns the prompts that have a pair, and writes `traces.jsonl` and `summary.json`."""
    folder, store = self.job.workdir.path / _FOLDER, self.job.workdir.store
    # Once a later stage has a checkpoint, the run's policy is fixed, and need not be loaded.
    if (store.steps(STAGE) or store.steps("rl")) and files.exists(folder / "summary.json"):
      weights = files.read_json(folder / "summary.json")["weights"]
    else:
      weights = export.fingerprint(self._frozen_policy())
    found = list(zip(self.prompts, self._traces(weights), strict=True))
    ranked = [(prompt, pairs) for prompt, traces in found if (pairs := self._pairs(traces))]
    traces = [trace for _, own in found for trace in own]
    confidences = [trace.confidence for trace in traces if trace.confidence is not None]
    summary = {
      "prompts": len(found),
      "traces": len(traces),
      "truncated": sum(trace.truncated for trace in traces),
      "with_answer": len(confidences),
      "mean_confidence": statistics.fmean(confidences) if confidences else None,
      "prompts_with_pairs": len(ranked),
      "pairs": sum(len(pairs) for _, pairs in ranked),
      "weights": weights,
    }
    write_rows(folder / "traces.jsonl", itertools.starmap(_row, found))
    files.write_json(folder / "summary.json", summary)
    if not ranked:
      raise UserError(
        f"No prompt has two traces whose confidences differ by more than rlsf.min_gap "
        f"({self.min_gap}). Of {len(traces)} traces, {summary['truncated']} ran into "
        f"rollout.max_new_tokens, and an answer was found in {len(confidences)}. Read "
        f"{folder / 'traces.jsonl'}, then mend that limit or cot_decoding.opening or .cue."
      )
    return ranked

  def _frozen_policy(self) -> PyTree:
    """All calls come before the RL stage starts or resumes."""
    if "policy" not in self.job.run.params:
      warm_start(self.job)
    return self.job.run.params["policy"]

  def _traces(self, weights: str) -> Iterator[list[Trace]]:
    job, decoding = self.job, self.decoding
    options = {name: value for name, value in vars(decoding).items() if name != "collect"}
    precision = job.config.rollout.dtype or job.config.model.dtype
    settings = [weights, precision, options, dataclasses.asdict(decoding.collect.sampling)]
    for number, some in parts_of("decoding traces", self.prompts, _PART):
      digest = fingerprint([settings, [job.encode(example) for example in some]])[:16]
      path = job.workdir.path / _FOLDER / "parts" / f"{number}-{digest}.json"
      if not files.exists(path):
        self._frozen_policy()
        files.write_bytes(path, json.dumps({"traces": decoding.traces(some, job.run)}).encode())
      yield from ([Trace(*saved) for saved in own] for own in files.read_json(path)["traces"])

  def _pairs(self, traces: Sequence[Trace]) -> list[tuple[Trace, Trace]]:
    """Two branches may spell one text, of which only the first counts."""
    distinct: dict[str, Trace] = {}
    for trace in traces:
      if trace.confidence is not None:
        distinct.setdefault(trace.text, trace)
    usable = list(distinct.values())
    places = ranked_pairs([t.confidence or 0.0 for t in usable], self.min_gap, self.only_extremes)
    return [(usable[winner], usable[loser]) for winner, loser in places]


def _example(prompt: Example, winner: Trace, loser: Trace) -> Example:
  """It has nothing of the row but the prompt."""
  texts = {"chosen": winner.text, "rejected": loser.text}
  return Example(
    prompt.id, prompt.prompt, fields={**texts, SAMPLED_IDS: (winner.tokens, loser.tokens)}
  )


def _row(example: Example, traces: Sequence[Trace]) -> dict[str, Any]:
  shown = [{"text": t.text, "answer": t.answer, "confidence": t.confidence} for t in traces]
  return {"prompt": example.prompt, "traces": shown}
