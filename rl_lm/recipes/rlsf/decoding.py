"""Chain-of-thought decoding: one greedy trace from each of the likeliest first tokens."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from rl_lm.errors import UserError
from rl_lm.evaluation.calibration import CONFIDENCE, auroc
from rl_lm.options import check_at_least
from rl_lm.recipes.rlsf import spans
from rl_lm.rollout.collector import GroupCollector
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Handle
from rl_lm.sampling import Completion, Request
from rl_lm.types import Episode, Example, Group

CUE = "\nSo the answer is"


class Trace(NamedTuple):
  """One branch. If it was cut off or no answer was found in it, the last two are None."""

  tokens: Sequence[int]
  text: str
  truncated: bool
  answer: str | None = None
  confidence: float | None = None


def confidence(top_probs: np.ndarray) -> float:
  """Returns the mean of p1 - p2, given the two largest probabilities at M places, shape [M, 2]."""
  return float(np.mean(top_probs[:, 0] - top_probs[:, 1]))


@dataclasses.dataclass(frozen=True)
class CotDecoding:
  """As an `eval.collector`, answers with the trace that is surest of its answer.

  Attributes:
    collect: Supplies the prompts' wording, the limits and the reward.
    config: The run's, if this evaluates.
    branches: How many first tokens to try. 1 is greedy decoding.
    opening: The delimiter that the answer follows, if the task has one.
    closing: The one after the answer. Empty means the end of the line.
    cue: With no `opening`, this is appended to the trace, and what the model then writes is sought
      in the trace. If it is empty too, the whole response is the answer.
    answer_tokens: How many tokens the model may write after the cue.
  """

  collect: GroupCollector
  _: dataclasses.KW_ONLY
  config: dataclasses.InitVar[ConfigDict | None] = None
  branches: int = 10
  opening: str = ""
  closing: str = ""
  cue: str = CUE
  answer_tokens: int = 12

  def __post_init__(self, config: ConfigDict | None) -> None:
    if not isinstance(self.collect, GroupCollector):
      raise UserError("cot_decoding does its own decoding, so list it first in eval.collector.")
    if self.collect.environment:
      raise UserError("cot_decoding answers in one turn. Unset rollout.environment.")
    sampling, is_hot = self.collect.sampling, config and config.eval.temperature
    if self.collect.group_size > 1 or is_hot or sampling.top_k or sampling.top_p < 1:
      raise UserError(
        "cot_decoding samples nothing, so it would ignore eval.samples, .temperature, .top_k and "
        ".top_p. Unset those, or else eval.collector and eval.figures."
      )
    check_at_least(1, "cot_decoding", branches=self.branches, answer_tokens=self.answer_tokens)
    if self.closing and not self.opening:
      raise UserError("cot_decoding.closing does nothing without cot_decoding.opening. Set it.")
    if self.cue and not self.opening and self._room() < 1:
      raise UserError(
        "cot_decoding.cue, with cot_decoding.answer_tokens after it, leaves none of "
        "rollout.max_new_tokens for a trace. Raise that."
      )

  def __call__(self, examples: Sequence[Example], run: Handle) -> list[Group]:
    found = self.traces(examples, run)
    groups: list[Group] = [
      [self._episode(example, trace, run) for trace in traces]
      for example, traces in zip(examples, found, strict=True)
    ]
    if self.collect.reward:
      groups = run.score(self.collect.reward, groups, len(groups))
    return [[self._surest(group)] for group in groups]

  def traces(self, examples: Sequence[Example], run: Handle) -> list[list[Trace]]:
    """Returns each example's traces, the greedy one first."""
    contexts = [self.collect.encode(example) for example in examples]
    starts = self._starts(contexts, run)
    requests = [Request(c, (), s) for c, own in zip(contexts, starts, strict=True) for s in own]
    written = self._greedy(requests, run, keep_top=2)
    stops = self.collect.sampling.stop_ids
    bodies = [[token for token in done.tokens.tolist() if token not in stops] for done in written]
    texts = [run.tokenizer.decode(body) for body in bodies]
    if self.opening:
      found = [spans.delimited(text, self.opening, self.closing) for text in texts]
    elif self.cue:
      found = list(map(spans.matched, texts, self._after_cue(requests, bodies, run)))
    else:
      found = list(map(spans.whole, texts))

    def trace(done: Completion, body: list[int], text: str, span: spans.Span | None) -> Trace:
      if done.truncated or not span:
        return Trace(done.tokens.tolist(), text, done.truncated)
      assert done.top_probs is not None
      sure = confidence(done.top_probs[spans.token_span(body, span, run.tokenizer.decode)])
      return Trace(done.tokens.tolist(), text, False, text[slice(*span)], sure)

    traces = map(trace, written, bodies, texts, found)
    return [list(itertools.islice(traces, len(own))) for own in starts]

  def _starts(
    self, contexts: Sequence[tuple[int, ...]], run: Handle
  ) -> list[list[tuple[int, ...]]]:
    """Returns what to force in each branch. The first is left free, so that it may stop at once."""
    if self.branches == 1:
      return [[()] for _ in contexts]
    sampling = self.collect.sampling

    def opens(token: int) -> bool:  # Special tokens, such as padding, have no text.
      text = "" if token in sampling.stop_ids else run.tokenizer.decode([token])
      return bool(text) and not any(stop in text for stop in sampling.stop_strings)

    def starts(done: Completion) -> list[tuple[int, ...]]:
      assert done.top_tokens is not None and done.top_probs is not None
      others = done.top_tokens[0][done.top_probs[0] > 0][1:].tolist()
      return [(), *((token,) for token in others if opens(token))]

    requests = [Request(context, ()) for context in contexts]
    return list(map(starts, self._greedy(requests, run, max_new_tokens=1, keep_top=self.branches)))

  def _after_cue(
    self, requests: Sequence[Request], bodies: Sequence[list[int]], run: Handle
  ) -> list[str]:
    cue, room = run.tokenizer.encode(self.cue), self._room()
    places = [place for place, body in enumerate(bodies) if 0 < len(body) <= room]
    cued = [Request((*requests[place].prompt, *bodies[place], *cue), ()) for place in places]
    said = self._greedy(cued, run, max_new_tokens=self.answer_tokens, stop_strings=())
    texts = {i: run.tokenizer.decode(d.tokens.tolist()) for i, d in zip(places, said, strict=True)}
    return [texts.get(place, "") for place in range(len(bodies))]

  def _room(self) -> int:
    """Returns the longest trace that can be cued. The model's context may hold no more."""
    encode = self.collect.encode
    cue = encode.tokenizer.encode(self.cue) if isinstance(encode, PromptEncoder) else ()
    return self.collect.sampling.max_new_tokens - len(cue) - self.answer_tokens

  def _greedy(self, requests: Sequence[Request], run: Handle, **changes: Any) -> list[Completion]:
    sampling = dataclasses.replace(self.collect.sampling, temperature=0.0, **changes)
    written = run.generate(requests, sampling, self.collect.model)
    if sampling.keep_top and any(done.top_probs is None for done in written):
      raise UserError("cot_decoding needs a rollout.generator that heeds SamplingParams.keep_top.")
    return written

  def _episode(self, example: Example, trace: Trace, run: Handle) -> Episode:
    return dataclasses.replace(
      Episode.given(example, self.collect.encode(example), trace.tokens, trace.text),
      off_policy=False,
      truncated=trace.truncated,
      version=run.version,
      metrics={} if trace.confidence is None else {CONFIDENCE: trace.confidence},
    )

  def _surest(self, group: Group) -> Episode:
    """Of equals the earlier branch wins, and so the greedy one if no trace has an answer."""
    best = max(group, key=lambda episode: episode.metrics.get(CONFIDENCE, -1.0))
    if self.branches == 1 or any(episode.score.total is None for episode in group):
      return best
    rated = [episode for episode in group if CONFIDENCE in episode.metrics]
    rewards = [episode.score.merit or 0.0 for episode in rated]
    ranking = auroc([episode.metrics[CONFIDENCE] for episode in rated], rewards)
    metrics = {"cot/greedy_reward": group[0].score.total, "cot/ranking": ranking}
    return best.with_metrics({name: x for name, x in metrics.items() if x is not None})
