"""Evaluates in full or compact mode, and has the policy critique steps that it is given."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np
from absl import logging
from ml_collections import ConfigDict

from rl_lm import hosts
from rl_lm.errors import choose
from rl_lm.options import check_at_least
from rl_lm.recipes.stc.f1 import score_verdicts
from rl_lm.recipes.stc.labelled import LABELLED
from rl_lm.recipes.stc.markup import SEPARATOR, Markup
from rl_lm.recipes.stc.rewards import outside_critiques
from rl_lm.rollout.seams import Collector, Handle
from rl_lm.sampling import Request
from rl_lm.training.run import Run
from rl_lm.types import Episode, Example, Group


@dataclasses.dataclass
class _Reading:
  """One pass of the critic over a given solution. `tokens` are those that it wrote."""

  example: Example
  context: tuple[int, ...]
  seed: tuple[int, ...]
  text: str = ""
  tokens: list[int] = dataclasses.field(default_factory=list)
  verdicts: list[int | None] = dataclasses.field(default_factory=list)
  truncated: bool = False

  @property
  def steps(self) -> list[tuple[str, int | None]]:
    return self.example.fields[LABELLED]

  def episode(self) -> Episode:
    tokens, score = np.array(self.tokens, np.int32), score_verdicts(self.steps, self.verdicts)
    chosen, turns = np.ones(len(tokens), bool), np.zeros_like(tokens)
    return Episode(
      *(self.example, self.context, tokens, chosen, turns, self.text, self.truncated), score=score
    )


class Inference:
  """A collector for evaluations. It solves ordinary rows, and critiques those of `labelled_steps`.

  Args:
    collect: The default collector.
    mode: `full`, or `compact`, which adds the flag that asks for no critiques.
    critique_tokens: The longest critique of a given step.
    config: Has the markup.
  """

  def __init__(
    self,
    collect: Collector,
    *,
    mode: str = "full",
    critique_tokens: int = 128,
    config: ConfigDict | None = None,
  ) -> None:
    check_at_least(1, "inference", critique_tokens=critique_tokens)
    self._markup, self._full = Markup.of(config), outside_critiques(collect, config=config)
    self._critique_tokens = critique_tokens
    self._is_compact = choose("inference.mode", mode, {"full": False, "compact": True})
    self._compact = dataclasses.replace(
      self._full, encode=lambda example: self._full.encode(self._markup.compact(example))
    )

  def __call__(self, examples: Sequence[Example], run: Handle) -> list[Group]:
    ordinary = [example for example in examples if LABELLED not in example.fields]
    solved = iter(self._solve(ordinary, run) if ordinary else ())
    read = iter(self._critique([e for e in examples if LABELLED in e.fields], run))
    return [next(read if LABELLED in example.fields else solved) for example in examples]

  def _solve(self, examples: Sequence[Example], run: Handle) -> list[Group]:
    if not self._is_compact:
      return self._full(examples, run)
    # The prompts were fitted to the context without the flag.
    sampling, longest = self._full.sampling, max(map(len, map(self._compact.encode, examples)))
    room = min(sampling.max_new_tokens, _context_length(run) - longest)
    self._compact.sampling = dataclasses.replace(sampling, max_new_tokens=room)
    return self._compact(examples, run)

  def _critique(self, examples: Sequence[Example], run: Handle) -> list[Group]:
    """Goes step by step, so that each critique sees the earlier ones, as it does in training."""
    full = self._full
    groups = [
      [
        _Reading(example, full.encode(example), (run.seed, full.stream, run.step, place, sample))
        for sample in range(full.group_size)
      ]
      for place, example in enumerate(examples)
    ]
    readings = going = [reading for group in groups for reading in group]
    while going := [r for r in going if len(r.verdicts) < len(r.steps)]:
      going = self._next_step(going, run)
    if (cut := [r for r in readings if len(r.verdicts) < len(r.steps)]) and hosts.is_first():
      logging.warning(
        "%d labelled solutions outgrew the model's context, starting with %s. The steps that it "
        "could not read count as misjudged.",
        *(len(cut), cut[0].example.id),
      )
    return [[reading.episode() for reading in group] for group in groups]

  def _next_step(self, readings: Sequence[_Reading], run: Handle) -> list[_Reading]:
    """Has one more step of each critiqued, and returns those for which there was room."""
    markup, tokenizer, limit = self._markup, run.tokenizer, self._critique_tokens
    asked = []
    for reading in readings:
      place = len(reading.verdicts)
      text = reading.text + SEPARATOR * bool(place) + markup.opened(reading.steps[place][0])
      prompt = reading.context + tokenizer.encode(text)
      if len(prompt) + limit <= _context_length(run):
        asked.append((reading, text, Request(prompt, (*reading.seed, place + 1))))
    sampling = dataclasses.replace(
      self._full.sampling, max_new_tokens=limit, stop_strings=(markup.critic_end,)
    )
    written = run.generate([request for *_, request in asked], sampling)
    for (reading, text, _), done in zip(asked, written, strict=True):
      words = tokenizer.decode([t for t in done.tokens if t not in sampling.stop_ids])
      body, closed, _ = words.partition(markup.critic_end)
      reading.verdicts.append(markup.verdict(markup.critic + body + closed))
      reading.text = text + body + closed
      reading.tokens += done.tokens.tolist()
      reading.truncated |= done.truncated
    return [reading for reading, *_ in asked]


def _context_length(run: Handle) -> int:
  """An evaluation is never ahead of training, so its handle is the run itself."""
  return cast(Run, run).decoder.arch.context_length
