"""Replaces the easiest training questions by dealt ones, and keeps those in the workdir."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging

from rl_lm import hosts
from rl_lm.checkpoints import files, sharing
from rl_lm.checkpoints.export import fingerprint as fingerprint_of_weights
from rl_lm.config import options_of
from rl_lm.errors import UserError
from rl_lm.options import check_at_least, check_within
from rl_lm.recipes.clarity import rewriting
from rl_lm.recipes.clarity.dealing import Dealer, Statement, stands_alone
from rl_lm.recipes.clarity.rewards import ChoiceSet
from rl_lm.recipes.parts import parts_of, read_or_make, write_rows
from rl_lm.recipes.teachers import IDENTITY, unload
from rl_lm.rewards.judges.cache import fingerprint
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.seeds import Stream
from rl_lm.sampling import SamplingParams
from rl_lm.training.evaluator import Validation
from rl_lm.training.job import Job
from rl_lm.types import Example, Outcome

PART_SIZE = 256


class Reformulation:
  """Builds the new questions before any training, and reads them from then on.

  Args:
    job: Only its training examples are used.
    dealer: Words the new questions.
    share: Of the questions, to replace.
    samples: Of the starting policy for each question, to rank them by.
  """

  def __init__(self, job: Job, dealer: Dealer, share: float, samples: int) -> None:
    check_within(0, 1, "clarity", reformulate=share)
    check_at_least(1, "clarity", rank_samples=samples)
    self._job, self._dealer, self._share, self._samples = job, dealer, share, samples
    self._folder = job.workdir.path / "reformulation"
    self._rewriter = rewriting.rewriter_of(job.config) if share else None

  def examples(self) -> Sequence[Example]:
    """Returns the training examples, with each new question in the place of an old one."""
    if not self._share:
      return self._job.examples
    examples = list(self._job.examples)
    for place, example in _read(self._folder / "questions.jsonl", len(examples)).items():
      examples[place] = example
    return examples

  def build(self) -> None:
    """Ranks, rewrites, deals and saves. The run must hold the starting policy."""
    if not self._share:
      return
    examples, dealer = list(self._job.examples), self._dealer
    random = np.random.default_rng((self._job.config.seed, Stream.DEALING))
    hands, held_out = [dealer.statements(example) for example in examples], self._held_out()
    alone = [place for place, example in enumerate(examples) if stands_alone(example)]
    unseen = [place for place in alone if held_out.isdisjoint(s.text for s in hands[place])]
    easy = self._easiest(examples, unseen, random)
    new = self._rewritten([examples[place] for place in easy], [hands[place] for place in easy])
    widest = max(map(len, new), default=0)
    dealt = {p: hand for p, hand in zip(easy, new, strict=True) if self._fits(hand, widest)}
    rows = zip(dealt, dealer.deal(list(dealt.values()), random), strict=True)
    write_rows(self._folder / "questions.jsonl", ({"place": place, **row} for place, row in rows))
    counts = {
      "questions": len(examples),
      "reformulated": len(dealt),
      "statements": sum(map(len, dealt.values())),
      "rewritten": sum(s not in hands[place] for place, hand in dealt.items() for s in hand),
      "kept_as_options_refer_to_others": len(examples) - len(alone),
      "kept_as_in_evaluation_data": len(alone) - len(unseen),
      "kept_as_too_long": len(easy) - len(dealt),
    }
    files.write_json(self._folder / "summary.json", counts)
    if hosts.is_first():
      print(f"Reformulation: {', '.join(f'{n} {k}' for k, n in counts.items() if n)}.")
      if len(dealt) < len(easy):
        logging.warning("To reformulate the long ones too, raise rollout.max_prompt_tokens.")

  def _held_out(self) -> set[str]:
    """The check for shared prompts could not see a test question's statements in a new one."""
    validations = [h.evaluator for h in self._job.method.hooks if isinstance(h, Validation)]
    return {
      statement.text
      for evaluator in filter(None, [self._job.test, *validations])
      for examples, _ in evaluator.sets.values()
      for example in examples
      for statement in self._dealer.statements(example)
    }

  def _easiest(
    self, examples: Sequence[Example], places: Sequence[int], random: np.random.Generator
  ) -> list[int]:
    """Ties are broken at random, since a weak model leaves many at 0."""
    if (count := round(self._share * len(examples))) >= len(places):
      return list(places)
    rates = self._pass_rates([examples[place] for place in places])
    order = np.lexsort((random.random(len(places)), -np.array(rates)))
    return sorted(places[index] for index in order[:count])

  def _pass_rates(self, examples: Sequence[Example]) -> list[float]:
    job, rollout = self._job, self._job.config.rollout
    ids, texts = job.run.tokenizer.stop_ids, tuple(rollout.stop_strings)
    sampling = SamplingParams(
      rollout.max_new_tokens, rollout.temperature, stop_ids=ids, stop_strings=texts
    )
    collect = GroupCollector(job.encode, sampling, self._samples, ChoiceSet(), None, Stream.RANKING)

    def measure(start: int, end: int) -> list[float]:
      groups = dataclasses.replace(collect)(examples[start:end], job.run.at_step(start))
      return [sum(e.score.outcome == Outcome.CORRECT for e in g) / len(g) for g in groups]

    policy = fingerprint_of_weights(job.run.params["policy"]), job.config.model.dtype, rollout.dtype
    settings = policy, job.config.seed, self._samples, repr(sampling)
    inputs = [(job.encode(example), example.answer) for example in examples]
    return self._in_parts("pass_rates", settings, inputs, measure)

  def _rewritten(
    self, examples: Sequence[Example], hands: Sequence[list[Statement]]
  ) -> list[list[Statement]]:
    if (model := self._rewriter) is None:
      return list(hands)
    pairs = [
      (e.fields["stem"], option) for e in examples for option in e.fields["options"].values()
    ]

    def write(start: int, end: int) -> list[str | None]:
      return sharing.first(lambda: rewriting.rewrite(model, pairs[start:end]))

    options = options_of(self._job.config, rewriting.SECTION)
    settings = [options.get(key) for key in IDENTITY]
    written = zip(self._in_parts("rewrites", settings, pairs, write), pairs, strict=True)
    texts = (text if text and rewriting.is_faithful(text, *pair) else "" for text, pair in written)
    unload(model)
    return [[s._replace(text=next(texts) or s.text) for s in hand] for hand in hands]

  def _fits(self, hand: Sequence[Statement], widest: int) -> bool:
    """Whether its longest statement could fill a question, so that any deal fits."""
    job, rollout = self._job, self._job.config.rollout
    longest = max(hand, key=lambda statement: len(job.run.tokenizer.encode(statement.text)))
    prompts = (self._dealer.question([longest] * widest, flip)["prompt"] for flip in (False, True))
    room = job.run.decoder.arch.context_length - rollout.max_new_tokens
    length = max(len(job.encode(Example(longest.source, prompt))) for prompt in prompts)
    return length <= min(room, rollout.max_prompt_tokens)

  def _in_parts(
    self, name: str, settings: Any, inputs: Sequence[Any], work: Callable[[int, int], list[Any]]
  ) -> list[Any]:
    """Saves each part under a name that sums up its inputs, so that a stopped build goes on."""

    def make(start: int, count: int) -> dict[str, Any]:
      return {name: work(start, start + count)}

    results = []
    for number, part in parts_of(name, inputs, PART_SIZE):
      start = number * PART_SIZE
      path = self._folder / name / f"{start}-{fingerprint([settings, part])[:16]}.json"
      results += read_or_make(path, make, start, len(part))[name]
    return results


@sharing.by_first
def _read(path: Path, count: int) -> dict[int, Example]:
  try:
    rows = list(map(json.loads, path.read_bytes().splitlines()))
    if len(rows) != (built := files.read_json(path.with_name("summary.json"))["reformulated"]):
      raise ValueError(f"it has {len(rows)} of {built} questions")
    return {
      range(count)[row["place"]]: Example(f"{path.name}:{line}", row["prompt"], row["answer"], row)
      for line, row in enumerate(rows, 1)
    }
  except (OSError, ValueError, LookupError, TypeError) as error:
    raise UserError(
      f"Cannot read {path}, which the run has trained on: {error}. Restore it, or choose a new "
      "workdir."
    ) from None
