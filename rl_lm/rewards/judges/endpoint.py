"""A judge behind any server that speaks OpenAI's protocol."""

import asyncio
import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from absl import logging

from rl_lm.errors import UserError
from rl_lm.judge_options import JudgeOptions
from rl_lm.rewards.awaiting import wait_for
from rl_lm.rewards.judges.cache import Cache, fingerprint
from rl_lm.rewards.judges.client import LOOP, Client, Rejected, RequestError
from rl_lm.rewards.judges.interface import (
  Failure,
  Prompt,
  Reply,
  Seed,
  before_stop,
  check_verdicts,
  seeds_for,
)
from rl_lm.rewards.judges.messages import as_sent
from rl_lm.rewards.judges.verdicts import Token, read_probabilities

T = TypeVar("T")
_Body = dict[str, Any]

# Room for a model that says a few words around its verdict.
_VERDICT_TOKENS = 16
_GUESS = ""  # It is in every refusal, so its fallback is tried last, whatever the server says.


def _without(body: _Body, *fields: str) -> _Body:
  return {field: value for field, value in body.items() if field not in fields}


# Servers differ in what they take. By a word in a refusal: the request to try in its place.
_FALLBACKS: Mapping[str, Callable[[_Body], _Body]] = {
  "max_completion_tokens": lambda body: {
    field.replace("max_tokens", "max_completion_tokens"): value for field, value in body.items()
  },
  "seed": lambda body: _without(body, "seed"),
  "stop": lambda body: _without(body, "stop"),
  "logprobs": lambda body: body | {"top_logprobs": 5} if "top_logprobs" in body else body,
  _GUESS: lambda body: _without(body, "logprobs", "top_logprobs"),
}


class EndpointJudge:
  """A `Judge` that sends chats to /chat/completions, and text to /completions."""

  needs_timeout = False  # Each request has its own, and waiting out a rate limit is no hang.
  concurrent = True

  def __init__(self, options: JudgeOptions, section: str = "judge") -> None:
    self._options, self._section = options, section
    self._client, self._cache = Client(options, section), Cache(options.cache)
    self._needed: set[str] = set()
    self._warned = False

  def check_ready(self) -> None:
    """Asks for one token, so that a wrong address, name or key shows before any work is done."""
    body = self._body([{"role": "user", "content": "Hello"}], max_tokens=1)
    try:
      wait_for(self._send(body, retries=min(self._options.retries, 2)), LOOP)
    except RequestError as error:
      # A base model may have no chat template, and a reasoning one writes nothing in one token.
      if not (isinstance(error, Rejected) and re.search("template|reasoning", str(error))):
        raise UserError(f"{self._section}.url: {error}") from None

  def generate(
    self,
    prompts: Sequence[Prompt],
    *,
    max_new_tokens: int,
    temperature: float = 0.0,
    seeds: Sequence[Seed] | None = None,
    stop: Sequence[str] = (),
  ) -> list[Reply | Failure]:
    """See `Judge`. Not every server heeds a seed, but the cache does."""
    settings: _Body = {"max_tokens": max_new_tokens, "temperature": temperature}
    settings |= {"stop": list(stop)} if stop else {}
    bodies = [
      self._body(prompt, **settings) | ({"seed": _one_number(seed)} if temperature else {})
      for prompt, seed in zip(prompts, seeds_for(prompts, seeds), strict=True)
    ]

    def read(reply: Reply, tokens: Sequence[Token]) -> Any:
      text = before_stop(reply.text, stop)
      return dataclasses.asdict(Reply(text, reply.truncated and text == reply.text))

    return self._answers(bodies, (), read, lambda kept: Reply(**kept))

  def probabilities(
    self, prompts: Sequence[Prompt], verdicts: Sequence[str]
  ) -> list[np.ndarray | Failure]:
    """See `Judge`. From a server that gives no log-probs, each is 0 or 1."""
    check_verdicts(verdicts)
    bodies = [
      self._body(prompt, max_tokens=_VERDICT_TOKENS, temperature=0.0)
      | ({"logprobs": 5} if isinstance(prompt, str) else {"logprobs": True, "top_logprobs": 20})
      for prompt in prompts
    ]

    def read(reply: Reply, tokens: Sequence[Token]) -> Any:
      if (found := read_probabilities(reply, tokens, verdicts)) is None:
        return Failure(f"The reply {reply.text!r:.200} is not one of {', '.join(verdicts)}.")
      if not tokens and not self._warned:
        self._warned = True
        logging.warning("%s gives no log-probs, so each verdict counts in full.", self._options.url)
      return found.tolist()

    return self._answers(bodies, verdicts, read, lambda kept: np.reshape(kept, len(verdicts)))

  def _body(self, prompt: Prompt, **settings: Any) -> _Body:
    if isinstance(prompt, str):
      return {"model": self._options.model, "prompt": prompt, **settings}
    return {"model": self._options.model, "messages": list(map(as_sent, prompt)), **settings}

  def _answers(
    self,
    bodies: Sequence[_Body],
    verdicts: Sequence[str],
    read: Callable[[Reply, Sequence[Token]], Any],
    restore: Callable[[Any], T],
  ) -> list[T | Failure]:
    """`read` gives a failure, or plain values to cache, from which `restore` makes the answer."""

    async def answer(name: str, body: _Body) -> T | Failure:
      with contextlib.suppress(TypeError, ValueError):  # It is missing, or damaged.
        return restore(self._cache.get(name))
      try:
        reply, tokens, guessed = await self._send(body, self._options.retries)
      except RequestError as error:
        return Failure(str(error))
      if self._client.leaks(reply.text):
        return Failure("The server's reply repeats the key, so it is not kept.")
      if isinstance(found := read(reply, tokens), Failure):
        return found
      if not guessed:  # Another try may get the log-probs.
        self._cache.put(name, found)
      return restore(found)

    # With the address, since two servers may well call different models by one name.
    names = [fingerprint([self._options.url, body, list(verdicts)]) for body in bodies]
    distinct = dict(zip(names, bodies, strict=True))

    async def answer_all() -> list[T | Failure]:
      return await asyncio.gather(*(answer(name, body) for name, body in distinct.items()))

    found = dict(zip(distinct, wait_for(answer_all(), LOOP), strict=True))
    return [found[name] for name in names]

  async def _send(self, body: _Body, retries: int) -> tuple[Reply, list[Token], bool]:
    """Also returns whether the log-probs were given up on a guess."""
    path = "chat/completions" if "messages" in body else "completions"
    async with self._client.turn():
      used, refusal = set(self._needed), ""
      while True:
        sent = _changed(body, used)
        try:
          completion = await self._client.post(path, sent, _read_completion, retries)
        except Rejected as error:
          refusal = str(error).lower()
          named = (word for word in _FALLBACKS if word in refusal)
          if (word := next((w for w in named if _changed(body, used | {w}) != sent), None)) is None:
            raise
          used.add(word)
        else:
          # Only now, as the refusal may have had another cause. A guess is never kept.
          self._needed |= used if "logprobs" in refusal else used - {_GUESS}
          return *completion, _GUESS in used - self._needed


def _changed(body: _Body, words: set[str]) -> _Body:
  for word, fallback in _FALLBACKS.items():
    body = fallback(body) if word in words else body
  return body


def _one_number(seed: Seed) -> int:
  return int(np.random.default_rng(list(seed)).integers(2**31))


def _read_completion(answer: Any) -> tuple[Reply, list[Token]]:
  choice = answer["choices"][0]
  text = choice["message"].get("content") if "message" in choice else choice["text"]
  if choice.get("finish_reason") == "content_filter" or text is None:
    raise Rejected("The server wrote no text: it refused, or spent all its tokens on reasoning.")
  if not isinstance(text, str):
    raise TypeError
  return Reply(text, choice.get("finish_reason") == "length"), _tokens(choice.get("logprobs") or {})


def _tokens(logprobs: Mapping[str, Any]) -> list[Token]:
  """Chats and plain completions each have a layout of their own."""
  if logprobs.get("content"):
    places = [
      (at["token"], {o["token"]: o["logprob"] for o in [*(at.get("top_logprobs") or ()), at]})
      for at in logprobs["content"]
    ]
  else:
    columns = (logprobs.get(name) or () for name in ("tokens", "token_logprobs", "top_logprobs"))
    places = [(text, {**top, text: own}) for text, own, top in zip(*columns, strict=False)]
  for text, likeliest in places:
    if not all(isinstance(t, str) and math.exp(p) < 1.01 for t, p in likeliest.items()):
      raise ValueError(text)
  return [Token(*place) for place in places]
