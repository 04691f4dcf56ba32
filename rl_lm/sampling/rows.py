"""A request, its result, and the host's record of the row between the two."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rl_lm.sampling.logits import SamplingParams
from rl_lm.sampling.steps import Drawn
from rl_lm.types import NO_ID

# A stop string is sought in this many of the last tokens beyond its own length in bytes.
_LOOK_BACK = 4


@dataclasses.dataclass(frozen=True)
class Awaited:
  """A reply that is still being made. Its row waits, with its cache, while the others decode.

  Attributes:
    result: Blocks until the reply is ready, and returns it.
    steps: After so many decode steps, or when no row can go on, the sampler calls that. It never
      asks whether a reply is ready, or the batches would depend on the clock.
  """

  result: Callable[[], Sequence[int] | None]
  steps: int


@dataclasses.dataclass(frozen=True)
class Request:
  """One response to write.

  Attributes:
    prompt: At least one token id. Requests with equal prompts share their computation.
    seed: With the position, all that the response's random numbers depend on. Give every seed
      the same number of entries: trailing zeros do not tell two apart.
    forced: Tokens that the response must begin with.
    reply: Given each finished turn's tokens, returns tokens to append before the row goes on
      with its cache, or None to end it. Either may be `Awaited`.
    spent: How many of the prompt's last tokens begin the response, and so count against
      `max_new_tokens`. Unlike forced ones they are shared, and not part of the completion.
  """

  prompt: tuple[int, ...]
  seed: tuple[int, ...]
  forced: tuple[int, ...] = ()
  reply: Callable[[Sequence[int]], Sequence[int] | Awaited | None] | None = None
  spent: int = 0


@dataclasses.dataclass(frozen=True)
class Completion:
  """A response of T tokens.

  Attributes:
    tokens: Shape [T].
    chosen: False where the token was forced or appended, shape [T].
    turns: The turn of each token. A reply belongs to the turn that it answers. Shape [T].
    logprobs: Under the distribution that the sampler drew from, shape [T].
    entropies: Of that distribution, shape [T].
    hidden: The final hidden state behind each token if asked for, shape [T, width].
    truncated: Whether the token limit ended it.
    top_tokens: The likeliest tokens at each position if asked for, shape [T, keep_top].
    top_probs: Their probabilities at temperature 1, likewise.
  """

  tokens: np.ndarray
  chosen: np.ndarray
  turns: np.ndarray
  logprobs: np.ndarray
  entropies: np.ndarray
  hidden: np.ndarray | None
  truncated: bool
  top_tokens: np.ndarray | None = None
  top_probs: np.ndarray | None = None


class Row:
  """A request that is being answered, at place `rank` of prefix slot `slot`."""

  def __init__(
    self, index: int, request: Request, sampling: SamplingParams, slot: int, rank: int
  ) -> None:
    self.index, self.request, self.slot, self.rank = index, request, slot, rank
    self.tokens: list[int] = []
    self.done = False
    self.awaited: Awaited | None = None
    self._sampling = sampling
    self._limit = limit = sampling.max_new_tokens - request.spent
    self._uniforms = np.random.default_rng(request.seed).random((limit, 2), np.float32)
    self._forced = np.full(limit, NO_ID, np.int32)
    self._turns = np.zeros(limit, np.int32)
    self._kept: list[Drawn] = []
    self._truncated = False
    self._turn_start = 0
    self._force(request.forced)

  @property
  def next_input(self) -> int:
    """The token that the model reads next."""
    return (self.tokens or self.request.prompt)[-1]

  def upcoming(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the forced tokens and random numbers of the next `steps` positions, or fewer."""
    span = slice(len(self.tokens), len(self.tokens) + steps)
    return self._forced[span], self._uniforms[span]

  def extend(self, drawn: Drawn, decode: Callable[[Sequence[int]], str]) -> None:
    """Takes this row's new tokens, up to the end of the turn. Later ones are dropped."""
    before = len(self.tokens)
    for token in drawn.token.tolist():
      self.tokens.append(token)
      if self._forced[len(self.tokens) - 1] == NO_ID and self._ends_turn(decode):
        self._end_turn()
        break
      if len(self.tokens) == self._limit:
        self.done = self._truncated = True
        break
    taken = len(self.tokens) - before
    self._kept.append(Drawn._make(x if x is None else x[:taken].copy() for x in drawn))

  def wait(self, steps: int) -> None:
    """Counts decode steps towards the awaited reply, and takes it if it is then due."""
    assert self.awaited is not None
    if left := max(self.awaited.steps - steps, 0):
      self.awaited = Awaited(self.awaited.result, left)
    else:
      self._take(self.awaited.result())

  def completion(self) -> Completion:
    """Returns what the row has written."""
    parts = zip(*self._kept, strict=True)
    joined: list[Any] = [None if x[0] is None else np.concatenate(x) for x in parts]
    tokens, logprobs, entropies, hidden, top_tokens, top_probs = joined
    return Completion(
      tokens=tokens,
      chosen=self._forced[: len(self.tokens)] == NO_ID,
      turns=self._turns[: len(self.tokens)],
      logprobs=logprobs,
      entropies=entropies,
      hidden=hidden,
      truncated=self._truncated,
      top_tokens=top_tokens,
      top_probs=top_probs,
    )

  def _ends_turn(self, decode: Callable[[Sequence[int]], str]) -> bool:
    if self.tokens[-1] in self._sampling.stop_ids:
      return True
    if not (stops := self._sampling.stop_strings):
      return False
    reach = max(len(stop.encode()) for stop in stops) + _LOOK_BACK
    text = decode(self.tokens[max(self._turn_start, len(self.tokens) - reach) :])
    return any(stop in text for stop in stops)

  def _end_turn(self) -> None:
    self._take(self.request.reply and self.request.reply(self.tokens[self._turn_start :]))

  def _take(self, reply: Sequence[int] | Awaited | None) -> None:
    self.awaited = None
    if isinstance(reply, Awaited):
      self.awaited = reply
    elif reply is None:
      self.done = True
    elif len(self.tokens) + len(reply) >= self._limit:
      self.done = self._truncated = True
    else:
      self._force(reply)
      self._turns[self._turn_start :] += 1

  def _force(self, tokens: Sequence[int]) -> None:
    self._turn_start = len(self.tokens) + len(tokens)
    self._forced[len(self.tokens) : self._turn_start] = tokens
