"""One episode's exchange with an environment. See docs/tools.md."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rl_lm import hosts
from rl_lm.errors import UserError
from rl_lm.model.tokenizer import Tokenizer
from rl_lm.rewards.awaiting import wait_for
from rl_lm.rewards.timeouts import in_background
from rl_lm.rollout import observations
from rl_lm.rollout.prompts import PromptEncoder
from rl_lm.rollout.seams import Environment
from rl_lm.sampling.rows import Awaited
from rl_lm.types import Episode, Example, Messages


class Budget(NamedTuple):
  """The `rollout` keys of these names. 0 sets no limit."""

  max_turns: int = 0
  max_observation_tokens: int = 0
  reply_wait_tokens: int = 64


class Conversation:
  """A request's `reply`: it shows each turn to the environment, and keeps what both sides said."""

  def __init__(
    self,
    example: Example,
    environment: Environment,
    tokenizer: Tokenizer,
    budget: Budget,
    chat: bool,
  ) -> None:
    self._example, self._environment, self._tokenizer = example, environment, tokenizer
    self._budget, self._chat = budget, chat
    self.turns: list[str] = []
    self._answers: list[Messages] = []

  def __call__(self, tokens: Sequence[int]) -> Sequence[int] | Awaited | None:
    stop_ids, environment = self._tokenizer.stop_ids, self._environment
    start = () if self.turns else self._tokenizer.encode(self._example.prefix)
    self.turns.append(self._tokenizer.decode([t for t in (*start, *tokens) if t not in stop_ids]))
    if len(self.turns) == self._budget.max_turns or self._is_final(self.turns[-1]):
      return None
    ask: Callable[[], Any] = functools.partial(_answer, environment, self._example, *self.turns)
    joined = functools.partial(self._joined, closed=tokens[-1] in stop_ids)
    begin = getattr(environment, "begin", None)
    if not (begin or getattr(environment, "concurrent", False) or _is_async(environment)):
      return joined(ask)
    if hosts.is_first() and begin:
      result = begin(self._example, tuple(self.turns))
      ask = functools.partial(_answer, lambda *_: result(), self._example)
    elif hosts.is_first():
      ask = in_background(ask).result
    return Awaited(lambda: joined(ask), self._budget.reply_wait_tokens)

  def recorded(self, episode: Episode) -> Episode:
    """Adds the messages and their counts. A turn that still awaits a reply is no answer."""
    count = int(episode.turns[-1])  # The last reply may not have fitted.
    messages: list[Mapping[str, Any]] = []
    for turn, answer in zip(self.turns, self._answers[:count], strict=False):
      messages += [{"role": "assistant", "content": turn}, *answer]
    results = [m for answer in self._answers for m in answer if m["role"] == "tool"]
    metrics = {"turns": count + 1, "observation_tokens": int((~episode.chosen).sum())}
    failures = sum(bool(result.get("failed")) for result in results)
    metrics |= {"tool_calls": len(results), "tool_failures": failures}
    said = (*messages, {"role": "assistant", "content": episode.text})
    episode = dataclasses.replace(episode.with_metrics(metrics), messages=said)
    if self._is_final(episode.text) is False:
      return dataclasses.replace(episode, text="", truncated=True)
    return episode

  def _is_final(self, turn: str) -> bool | None:
    is_final = getattr(self._environment, "is_final", None)
    return is_final and bool(is_final(turn))

  def _joined(self, ask: Callable[[], Any], closed: bool) -> Sequence[int] | None:
    # On one host, since it may have side effects, and may not answer twice alike.
    if (answer := hosts.on_first(ask)) is None:
      return None
    limit, tokenizer = self._budget.max_observation_tokens, self._tokenizer
    given = [{"role": "user", "content": answer}] if isinstance(answer, str) else answer
    shown = [{**m, "content": observations.cut(m["content"], limit, tokenizer)} for m in given]
    self._answers.append(shown)
    if isinstance(answer, str):
      return tokenizer.encode(shown[0]["content"])
    return observations.between_turns(shown, tokenizer, chat=self._chat, closed=closed)


def is_chat(example: Example, encode: Callable[[Example], Any]) -> bool:
  """Whether the example's prompt goes through the chat template."""
  return isinstance(encode, PromptEncoder) and not isinstance(encode.worded(example.prompt), str)


def demonstration(
  example: Example, encode: PromptEncoder, environment: Any = None, budget: Budget | None = None
) -> Episode:
  """Returns the episode in which the policy writes the example's answer.

  An environment with the method `turns_of` cuts the answer into turns, and replies to each.
  """
  assert example.answer is not None
  if not hasattr(environment, "turns_of"):
    return Episode.given(example, encode(example), encode.response(example, example.answer))
  texts, budget = environment.turns_of(example.answer), (budget or Budget())._replace(max_turns=0)
  reply = Conversation(example, environment, encode.tokenizer, budget, is_chat(example, encode))
  tokens: list[int] = []
  chosen: list[bool] = []
  turns: list[int] = []
  for number, text in enumerate(texts):
    said = encode.response(example, text)
    answer = reply(said) if number + 1 < len(texts) else None
    heard = (answer.result() if isinstance(answer, Awaited) else answer) or ()
    tokens += [*said, *heard]
    chosen += [True] * len(said) + [False] * len(heard)
    turns += [number] * (len(tokens) - len(turns))
  given = Episode.given(example, encode(example), tokens)
  return dataclasses.replace(given, chosen=np.array(chosen), turns=np.array(turns, np.int32))


def _is_async(environment: Any) -> bool:
  return any(map(inspect.iscoroutinefunction, (environment, type(environment).__call__)))


def _answer(environment: Environment, example: Example, *turns: str) -> str | Messages | None:
  answer: Any = environment(example, turns)
  if inspect.isawaitable(answer):
    answer = wait_for(answer, "environments")
  match answer:
    case None | str():
      return answer
    case [_, *_] if all(_is_message(message) for message in answer):
      return [dict(message) for message in answer]
  raise UserError(
    f"On {example.id} the environment returned {answer!r:.80}. Return text, a list of messages "
    "with a role and a text as content, or None."
  )


def _is_message(message: Any) -> bool:
  return isinstance(message, Mapping) and all(
    isinstance(message.get(key), str) for key in ("role", "content")
  )
